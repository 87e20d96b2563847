"""Whether a search beats the settings that it starts from: python benchmarks/tuning.py [--out DIR] [--workers N]

It runs `canter tune`, then trains the config that was found, the shipped tuned settings and the constructor's defaults
for the same number of steps, on seeds that the search has not seen. With the same --out it goes on where it stopped.
"""

import argparse
import os
import shlex
import subprocess
import sys
from pathlib import Path

from canter.experiment.aggregate import estimate
from canter.experiment.folder import open_run
from canter.experiment.running import result_of

SEARCH_SEED, FRESH_SEED, TEST_EPISODES = 0, 1_000_000, 50


def canter(*arguments: object) -> None:
    words = [str(argument) for argument in arguments]
    print(f"$ canter {shlex.join(words)}", flush=True)
    before = os.times()
    subprocess.run([sys.executable, "-m", "canter", *words], check=True)
    after = os.times()
    used = after.children_user + after.children_system - before.children_user - before.children_system
    print(f"({used:.0f} s of CPU, in {after.elapsed - before.elapsed:.0f} s)\n", flush=True)


def final_returns(folder: Path) -> list[float]:
    results = sorted(result_of(open_run(file)) for file in folder.glob("*/settings.yml"))
    return [result.last.mean for result in results]


def with_interval(scores: list[float]) -> str:
    value, low, high = estimate(scores)
    return f"{value:,.0f} ({low:,.0f} to {high:,.0f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algorithm", default="ppo")
    parser.add_argument("--env", default="Pendulum-v1")
    parser.add_argument("--steps", type=int, default=50_000)
    parser.add_argument("--trials", type=int, default=50)
    parser.add_argument("--seeds", type=int, default=1, help="in each trial")
    parser.add_argument("--confirm", type=int, default=5)
    parser.add_argument("--fresh-seeds", type=int, default=10)
    parser.add_argument("--workers", type=int, default=1, help="with one, the search is repeatable")
    parser.add_argument("--out", type=Path, default=Path("runs/benchmark_tuning"))
    given = parser.parse_args()
    task = given.algorithm, given.env, "--steps", given.steps, "--workers", given.workers
    effort = "--trials", given.trials, "--seeds", given.seeds, "--confirm", given.confirm
    canter("tune", *task, *effort, "--seed", SEARCH_SEED, "--out", given.out / "search")

    rivals = {"found": ["--config", given.out / "search" / "best.yml"], "tuned": [], "defaults": ["--no-tuned"]}
    fresh = "--seeds", given.fresh_seeds, "--seed", FRESH_SEED
    test = "--eval-every", given.steps, "--eval-episodes", TEST_EPISODES
    for name, source in rivals.items():
        canter("train", *task, *source, *fresh, *test, "--out", given.out / name)

    returns = {name: final_returns(given.out / name) for name in rivals}
    print("| Settings | Mean return (95% interval) | Gain of the found ones, seed by seed | Seeds won | Each seed |")
    print("|---|--:|--:|--:|---|")
    for name, scores in returns.items():
        gains = [found - score for found, score in zip(returns["found"], scores, strict=True)]
        versus = " | " if name == "found" else f"{with_interval(gains)} | {sum(gain > 0 for gain in gains)}"
        print(f"| {name} | {with_interval(scores)} | {versus} | {', '.join(f'{score:.0f}' for score in scores)} |")


if __name__ == "__main__":
    main()
