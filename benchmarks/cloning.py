"""Whether cloning 10 expert episodes solves CartPole: python -m benchmarks.cloning [--seeds N] [--first-seed N]

For each seed, a PPO expert is trained and recorded, and a new policy is cloned with `pretrain`'s defaults but for the
number of epochs. It is scored on 100 episodes that neither has seen. `--speed` times an epoch instead, and
`--keeping` shows how much of a clone is left on Pendulum after `learn`.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np

from canter import PPO, SAC, TD3
from canter.common.callbacks import BehavioralCloning
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.demonstrations import record

TASK, GOAL, EPISODES, EPOCHS = "CartPole-v1", 475, 10, 20
_EXPERT = {"n_steps": 32, "batch_size": 256, "gae_lambda": 0.8, "gamma": 0.98, "n_epochs": 20}


def by_rule(observation: np.ndarray) -> int:
    """An expert that needs no training."""
    return int(observation @ [0.1, 0.5, 3.0, 1.0] > 0)


def trained_expert(seed: int) -> PPO:
    """Now and then PPO ends below the goal itself, which is found out before anything is cloned."""
    schedules: dict[str, Any] = {"learning_rate": lambda left: 1e-3 * left, "clip_range": lambda left: 0.2 * left}
    for attempt in range(seed, seed + 500, 100):
        model = PPO("MlpPolicy", make_vec_env(TASK, 8), seed=attempt, **_EXPERT, **schedules).learn(100_000)
        if mean_return(model, 90_000 + attempt, 20) >= GOAL:
            return model
        print(f"PPO with seed {attempt} is no expert, and is trained again", flush=True)
    raise RuntimeError("PPO has not solved CartPole in five attempts.")


def mean_return(model: Any, seed: int, episodes: int, deterministic: bool = True, task: str = TASK) -> float:
    env = make_vec_env(task, min(episodes, 20), seed=seed)
    return float(np.mean(evaluate_policy(model, env, episodes, deterministic, return_episode_rewards=True)[0]))


def clone(seed: int, expert: Any) -> tuple[PPO, float]:
    """Also returns the demonstrations' mean return."""
    demonstrations, model = record(expert, TASK, EPISODES, seed=10_000 + 100 * seed), PPO("MlpPolicy", TASK, seed=seed)
    model.pretrain(demonstrations, EPOCHS)
    return model, float(demonstrations.returns.mean())


def cloned_return(seed: int, evaluations: int = 100) -> float:
    """The short form, with the rule as the expert."""
    return mean_return(clone(seed, by_rule)[0], 50_000 + 100 * seed, evaluations)


def time_epochs() -> None:
    demonstrations = record(by_rule, TASK, EPISODES, seed=0)
    for backend in ("eager", "replay"):
        model = PPO("MlpPolicy", TASK, seed=0, backend=backend)
        model.pretrain(demonstrations, 1)
        began = time.process_time()
        model.pretrain(demonstrations, EPOCHS)
        print(f"{backend}: {(time.process_time() - began) / EPOCHS * 1e3:.1f} ms of CPU for an epoch")


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pumps the pendulum to the energy that it has at the top, and balances it there."""
    height, side, speed = observation
    excess = speed**2 / 2 + 15 * (height - 1)
    torque = -10 * np.arctan2(side, height) - 2 * speed if height > 0.85 else -2 * np.sign(speed * excess + 1e-6)
    return np.clip([torque], -2, 2).astype(np.float32)


def show_keeping(seed: int) -> None:
    task = "Pendulum-v1"
    demonstrations = record(swing_up, task, 30, seed=seed)
    print(f"expert {demonstrations.returns.mean():.0f}")
    for cls, epochs, steps in ((PPO, 150, 6144), (SAC, 30, 1500), (TD3, 30, 1500)):
        for strength in (0, 5):
            model = cls("MlpPolicy", task, batch_size=64, policy_kwargs={"net_arch": [64, 64]}, seed=seed)
            model.pretrain(demonstrations, epochs)
            before = mean_return(model, 50_000, 20, task=task)
            model.learn(steps, BehavioralCloning(demonstrations, strength, steps=0) if strength else None)
            after = mean_return(model, 50_000, 20, task=task)
            print(
                f"{cls.__name__}, strength {strength}: clone {before:.0f}, after {steps} steps {after:.0f}", flush=True
            )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=6)
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--keeping", action="store_true")
    options = parser.parse_args()
    if options.speed or options.keeping:
        time_epochs() if options.speed else show_keeping(options.first_seed)
        return 0
    scores = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        model, shown = clone(seed, trained_expert(1000 + seed))
        unseen = 50_000 + 100 * seed
        scores.append(mean_return(model, unseen, 100))
        sampling, later = mean_return(model, unseen, 100, False), mean_return(model.learn(10_000), unseen, 100)
        print(
            f"seed {seed}: expert {shown:.1f}, clone {scores[-1]:.1f}, when sampling {sampling:.1f}, "
            f"after 10,000 steps of PPO {later:.1f}",
            flush=True,
        )
    print(f"{sum(score >= GOAL for score in scores)} of {len(scores)} clones reach {GOAL}")
    return int(min(scores) < GOAL)


if __name__ == "__main__":
    sys.exit(main())
