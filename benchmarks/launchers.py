"""What each launcher adds to the time of its jobs, and what threads do to speed and to the last bits.

python benchmarks/launchers.py [--steps N] [--updates N]
"""

import argparse
import hashlib
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter import PPO, SAC
from canter.experiment.launch import Launcher, Link, LocalLauncher, RayLauncher, SequentialLauncher


@dataclass
class Train:
    algorithm: Any
    env: str
    steps: int
    seed: int
    name: str = "run"
    folder: None = None

    def run(self, folder: Path | None, link: Link) -> tuple[float, str]:
        start = time.perf_counter()
        model = self.algorithm("MlpPolicy", self.env, seed=self.seed).learn(self.steps)
        return time.perf_counter() - start, hashlib.sha256(model.policy.parameters_to_vector()).hexdigest()


def measure(label: str, launcher: Launcher, jobs: list[Train]) -> None:
    start = time.perf_counter()
    seconds, weights = zip(*(outcome.result for outcome in launcher.run(jobs, show_progress=False)))
    whole, median = time.perf_counter() - start, sorted(seconds)[len(seconds) // 2]
    bits = hashlib.sha256("".join(weights).encode()).hexdigest()[:8]
    print(f"{label:32} {whole:5.1f} s in all  {median:5.2f} s a job (median)  weights {bits}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000, help="of each of the ten PPO runs")
    parser.add_argument("--updates", type=int, default=300, help="of each of the two SAC runs")
    options = parser.parse_args()
    warm_up = [Train(PPO, "CartPole-v1", 4096, 0), Train(SAC, "Pendulum-v1", 110, 0)]
    SequentialLauncher().run(warm_up, show_progress=False)  # fills the code cache

    ten = [Train(PPO, "CartPole-v1", options.steps, 1000 * index) for index in range(10)]
    measure("PPO, local, forked", LocalLauncher(start_method="fork"), ten)
    measure("PPO, local, spawned", LocalLauncher(start_method="spawn"), ten)
    two = [Train(SAC, "Pendulum-v1", 100 + options.updates, 1000 * index) for index in range(2)]
    for threads in (1, 2):
        measure(f"SAC, sequential, threads={threads}", SequentialLauncher(threads=threads), two)
        measure(f"SAC, two workers, threads={threads}", LocalLauncher(2, threads=threads), two)
    measure("PPO, private Ray", RayLauncher(), ten)


if __name__ == "__main__":
    main()
