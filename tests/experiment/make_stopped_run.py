"""How `run_format_1_stopped` was made: `python make_stopped_run.py FOLDER`. A released sample is never made again."""

import signal
import sys

from gymnasium.envs.classic_control import CartPoleEnv

from canter.cli import main

COMMAND = (
    "train ppo CartPole-v1 --seed 1 --steps 192 --checkpoint-every 64 --set n_steps=16 --set n_envs=2 "
    "--set batch_size=32 --set n_epochs=1 --set normalize=true --set learning_rate=lin_3e-3 "
    "--set policy_kwargs.net_arch=[4] --set backend=eager"
)

if __name__ == "__main__":
    steps, step = [], CartPoleEnv.step

    def interrupted(self, action):
        steps.append(action)
        if len(steps) == 80:
            signal.raise_signal(signal.SIGINT)
        return step(self, action)

    CartPoleEnv.step = interrupted
    sys.modules["matplotlib"] = None
    main([*COMMAND.split(), "--out", sys.argv[1]])
