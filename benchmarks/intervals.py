"""How often the 95% intervals over seeds hold the true value: python benchmarks/intervals.py"""

import itertools
import math

import numpy as np

from canter.experiment.aggregate import INTERVALS, STATISTICS, aggregate_curves

STUDIES, AT_ONCE = 5000, 500
CASES = [*((runs, "normal") for runs in (3, 5, 10, 20)), (10, "exponential")]
TRUTH = {"normal": {"mean": 0, "iqm": 0}, "exponential": {"mean": 1, "iqm": 1 + math.log(4) - 1.5 * math.log(3)}}


def coverage(statistic: str, interval: str, runs: int, law: str) -> float:
    """Each step of a band is a study of its own."""
    tables = getattr(np.random.default_rng(0), law)(size=(STUDIES // AT_ONCE, runs, AT_ONCE))
    bands = [aggregate_curves([(range(AT_ONCE), run) for run in table], statistic, interval) for table in tables]
    truth = TRUTH[law][statistic]
    return float(np.mean([(band.low < truth) & (truth < band.high) for band in bands]))


if __name__ == "__main__":
    print("| Runs |", " | ".join(f"{runs}, {law}" for runs, law in CASES), "|")
    for interval, statistic in itertools.product(INTERVALS, STATISTICS):
        shares = [f"{coverage(statistic, interval, *case):.0%}" for case in CASES]
        print(f"| {statistic.replace('iqm', 'IQM')}, {interval} |", " | ".join(shares), "|")
