"""The eager back end beside Stable-Baselines3 and sb3-contrib: python -m benchmarks.eager [WORKLOAD ...]

The difference is smaller than a shared machine's drift between two processes. So both models live in one process, on
one thread, and take short turns. A row is the median and the quartiles of the ratios of their processor times.
"""

import argparse
import os
import statistics
import time

import torch

from benchmarks.workloads import PONG, WORKLOADS, Workload, build

SHORT = {"n_steps": 256}
TURNS = {
    "ppo": (WORKLOADS["ppo"]._replace(options=SHORT), 256),
    "ppo-8-envs": (WORKLOADS["ppo-8-envs"], 256),
    "ppo-halfcheetah": (WORKLOADS["ppo-halfcheetah"]._replace(options=SHORT), 256),
    "ppo-customised": (WORKLOADS["ppo-customised"]._replace(options=SHORT), 256),
    "a2c": (WORKLOADS["a2c"], 100),
    "maskable-ppo": (WORKLOADS["maskable-ppo"]._replace(options=SHORT), 256),
    "recurrent-ppo": (WORKLOADS["recurrent-ppo"], 256),
    "trpo": (WORKLOADS["trpo"]._replace(options=SHORT), 256),
    "ars": (WORKLOADS["ars"]._replace(options={"n_delta": 2}), 800),
    "dqn": (WORKLOADS["dqn"], 200),
    "qrdqn": (Workload("QRDQN", "CartPole-v1"), 16),
    "ddpg": (Workload("DDPG", "Pendulum-v1"), 10),
    "td3": (WORKLOADS["td3"], 10),
    "sac": (WORKLOADS["sac"], 10),
    "sac-small": (WORKLOADS["sac-small"], 25),
    "tqc": (WORKLOADS["tqc"], 6),
    "crossq": (WORKLOADS["crossq"], 3),
    "atari-ppo": (Workload("PPO", PONG, 4, {"n_steps": 16, "batch_size": 64, "n_epochs": 4}), 64),
    "atari-dqn": (WORKLOADS["atari-dqn"], 16),
}
"""Each workload, and the steps of one turn."""


def ratios(workload: Workload, turn: int, turns: int) -> list[float]:
    pairs = [build(library, workload) for library in ("canter", "stable_baselines3")]

    def seconds(which: int, steps: int) -> float:
        model, callback = pairs[which]
        start = time.process_time()
        model.learn(steps, callback, reset_num_timesteps=False)
        return time.process_time() - start

    for which in (0, 1):
        seconds(which, workload.warm_up)
    return [seconds(1, turn) / seconds(0, turn) for _ in range(turns)]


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
        low, median, high = statistics.quantiles(ratios(*TURNS[name], arguments.turns), n=4)
        print(f"| `{name}` | {median:.2f}x | {low:.2f} to {high:.2f} |", flush=True)
        slowest = min(slowest, median)
    raise SystemExit(slowest < 1)


if __name__ == "__main__":
    main()
