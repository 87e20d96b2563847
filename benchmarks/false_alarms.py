"""How often `canter compare` is wrong when the methods do not differ: python benchmarks/false_alarms.py

The first table is the share of studies that call any of 56 tasks different. The second is how often the 95% interval
of each aggregate holds the true value.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from canter.experiment.comparing.aggregates import AGGREGATES, aggregate
from canter.experiment.comparing.significance import one_way_anova, welch_anova
from canter.experiment.comparing.verdicts import adjusted

TASKS, ALPHA = 56, 0.05

Law = Callable[[np.random.Generator, tuple[int, int, int]], np.ndarray]
"""Scores as `[task, method, run]`, with one true mean for all methods."""


def spreads(shape: tuple[int, int, int]) -> np.ndarray:
    return np.geomspace(1, 4, shape[1])[:, None]


CASES: dict[str, Law] = {
    "normal": lambda rng, shape: rng.normal(size=shape),
    "skewed (log-normal)": lambda rng, shape: rng.lognormal(size=shape),
    "normal, spreads 1 to 4": lambda rng, shape: rng.normal(size=shape) * spreads(shape),
    "skewed (exponential), spreads 1 to 4": lambda rng, shape: (rng.exponential(size=shape) - 1) * spreads(shape),
    "half of the runs fail": lambda rng, shape: (rng.random(shape) < 0.5) + rng.normal(0, 0.05, shape),
}


class Rates(NamedTuple):
    verdict: float
    one_way: float
    """With Holm's correction too."""
    uncorrected: float


def false_alarms(law: Law, methods: int, runs: int, studies: int) -> Rates:
    rng, flags = np.random.default_rng(0), []
    for _ in range(studies):
        tasks = law(rng, (TASKS, methods, runs)).tolist()
        welch, one_way = (
            adjusted({str(task): test(groups) for task, groups in enumerate(tasks)}).values()
            for test in (welch_anova, one_way_anova)
        )
        least = [min(test.adjusted_p for test in welch), min(test.adjusted_p for test in one_way)]
        flags.append(np.array([*least, min(test.p for test in one_way)]) < ALPHA)
    return Rates(*np.mean(flags, 0).tolist())


def coverage(tasks: int, runs: int, studies: int) -> list[float]:
    """The tasks' true means are spread evenly over 0 to 1, and runs are normal around them."""
    rng, means = np.random.default_rng(0), (np.arange(tasks)[:, None] + 0.5) / tasks

    def estimates(count: int, resamples: int) -> list:
        scores = list(rng.normal(means, 0.3, (tasks, count)))
        return list(aggregate({"": scores}, resamples=resamples).estimates[""].values())

    truth = [each.value for each in estimates(200_000, 1)]
    held = [[low < true < high for true, (_, low, high) in zip(truth, estimates(runs, 1000))] for _ in range(studies)]
    return np.mean(held, 0).tolist()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=2000)
    studies = parser.parse_args().studies
    designs = [(2, 5), (3, 5), (3, 10), (3, 20)]
    print("| Scores |", " | ".join(f"{methods} methods, {runs} runs" for methods, runs in designs), "|")
    for name, law in CASES.items():
        rates = [false_alarms(law, *design, studies) for design in designs]
        print(f"| {name} |", " | ".join(f"{each.verdict:.1%} ({each.one_way:.1%})" for each in rates), "|", flush=True)
        if name == "normal":
            print("| the same, uncorrected |", " | ".join(f"({each.uncorrected:.1%})" for each in rates), "|")
    print("\n| Tasks, runs |", " | ".join(AGGREGATES), "|")
    for tasks, runs in [(1, 5), (1, 10), (1, 20), (26, 3), (26, 5), (26, 10)]:
        shares = coverage(tasks, runs, studies // 2)
        print(f"| {tasks}, {runs} |", " | ".join(f"{share:.0%}" for share in shares), "|", flush=True)
