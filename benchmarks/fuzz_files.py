"""Fuzzes every reader of files, canter's own and Stable-Baselines3's, and exits with 1 if one misbehaves.

    python benchmarks/fuzz_files.py [--seconds 300] [--seed 0] [--case N]

A changed file must load, or raise an ArchiveError with its name: no other error, crash, hang or swelling.
`--case` loads one case in this process, for a debugger. It needs `fork`, and the repository's tests/ folder.
"""

import argparse
import functools
import os
import sys
from pathlib import Path

os.environ.setdefault("OMP_NUM_THREADS", "1")  # a pool of threads does not survive a fork
sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.store import fuzzing


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int)
    options = parser.parse_args()
    if options.case is not None:
        case = fuzzing.changed(options.seed, options.case)
        print(case.load(fuzzing.named(case.contents)))
        return 0
    samples, count = fuzzing.samples(), len(fuzzing.enlargements())
    reports = {"each option made large": fuzzing.run(fuzzing.enlarged, count)}
    changed = functools.partial(fuzzing.changed, options.seed)
    reports[f"random changes to {len(samples)} samples"] = fuzzing.run(changed, sys.maxsize, options.seconds)
    for title, report in reports.items():
        print(f"{title}: {report.outcomes.total():,} files, {dict(report.outcomes)}, {len(report.faults)} faults")
        print(f"  slowest: {report.slowest[0]:.2f} s ({report.slowest[1]})")
        print(f"  most memory: {report.largest[0] >> 20} MiB ({report.largest[1]})", *report.faults, sep="\n")
    return any(report.faults for report in reports.values())


if __name__ == "__main__":
    sys.exit(main())
