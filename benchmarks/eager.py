"""The eager back end beside Stable-Baselines3 and sb3-contrib: python benchmarks/eager.py [WORKLOAD ...]

The difference is smaller than a shared machine's drift between two processes. So both models live in one process, on
one thread, and take short turns. A row is the median and the quartiles of the ratios of their processor times.
"""

import argparse
import os
import statistics
import time

import torch
from speed import PONG, SMALL, WORKLOADS, Workload, build

SHORT = {"n_steps": 256}
TURNS = {
    "ppo": Workload("PPO", "CartPole-v1", 256, options=SHORT),
    "ppo-8-envs": WORKLOADS["ppo-8-envs"]._replace(steps=256),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5", 256, options=SHORT),
    "ppo-customised": Workload("PPO", "CartPole-v1", 256, options=SHORT, variant="customised"),
    "a2c": Workload("A2C", "CartPole-v1", 100),
    "maskable-ppo": Workload("MaskablePPO", "CartPole-v1", 256, options=SHORT, variant="own env"),
    "recurrent-ppo": WORKLOADS["recurrent-ppo"]._replace(steps=256),
    "trpo": Workload("TRPO", "CartPole-v1", 256, options=SHORT),
    "ars": Workload("ARS", "Pendulum-v1", 800, options={"n_delta": 2}),
    "dqn": Workload("DQN", "CartPole-v1", 200, warm_up=200),
    "qrdqn": Workload("QRDQN", "CartPole-v1", 16, warm_up=120),
    "ddpg": Workload("DDPG", "Pendulum-v1", 10, warm_up=110),
    "td3": WORKLOADS["td3"]._replace(steps=10),
    "sac": WORKLOADS["sac"]._replace(steps=10),
    "sac-small": Workload("SAC", "Pendulum-v1", 25, options=SMALL, warm_up=110),
    "tqc": WORKLOADS["tqc"]._replace(steps=6),
    "crossq": WORKLOADS["crossq"]._replace(steps=3),
    "atari-ppo": Workload("PPO", PONG, 64, 4, {"n_steps": 16, "batch_size": 64, "n_epochs": 4}),
    "atari-dqn": WORKLOADS["atari-dqn"]._replace(steps=16),
}


def ratios(workload: Workload, turns: int) -> list[float]:
    pairs = [build(library, workload) for library in ("canter", "stable_baselines3")]

    def seconds(which: int, steps: int) -> float:
        model, callback = pairs[which]
        start = time.process_time()
        model.learn(steps, callback, reset_num_timesteps=False)
        return time.process_time() - start

    for which in (0, 1):
        seconds(which, workload.warm_up)
    return [seconds(1, workload.steps) / seconds(0, workload.steps) for _ in range(turns)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(TURNS))
    parser.add_argument("--turns", type=int, default=15)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(TURNS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    os.environ["CANTER_BACKEND"] = "eager"
    torch.set_num_threads(1)
    print("| Workload | Speed-up | Quartiles |\n|---|--:|--:|")
    slowest = float("inf")
    for name in arguments.names or TURNS:
        low, median, high = statistics.quantiles(ratios(TURNS[name], arguments.turns), n=4)
        print(f"| `{name}` | {median:.2f}x | {low:.2f} to {high:.2f} |", flush=True)
        slowest = min(slowest, median)
    raise SystemExit(slowest < 1)


if __name__ == "__main__":
    main()
