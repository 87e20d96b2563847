"""Random models and edits, replayed and compared with eager PyTorch: python benchmarks/fuzz_replay.py --minutes 10

Scenarios take turns on the machines of `tests/replay/machines.py`: this processor or plain SSE2, with or without guard
pages. Some are also run with their programs dropped before each round, which must change no bit. A failure is printed
as data: pass that to `--scenario` to run it alone. It needs the repository's tests and their dependencies.
"""

import argparse
import ast
import collections
import faulthandler
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path
from typing import Any

import torch
from hypothesis import HealthCheck, Phase, given, seed, settings

sys.path.insert(0, str(Path(__file__).parents[1]))

from tests.replay.lockstep import assert_history_changes_no_bit, assert_replay_matches_eager
from tests.replay.machines import MACHINES
from tests.replay.scenarios import scenarios

BATCH = 40


def generate(number: int) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = []

    @seed(number)
    @settings(max_examples=10 * BATCH, phases=[Phase.generate], database=None, suppress_health_check=list(HealthCheck))
    @given(scenarios())
    def collect(scenario: dict[str, Any]) -> None:
        found.append(scenario)

    collect()
    return found[::-10]  # neighbours are often small changes to one another, and the first are the simplest


class Tally:
    def __init__(self) -> None:
        self.algorithms: collections.Counter[str] = collections.Counter()
        self.rounds = self.excused = self.failures = 0
        self.worst = 0.0

    def check(self, scenario: dict[str, Any], machine: str) -> None:
        self.algorithms[scenario["algorithm"]] += 1
        try:
            with MACHINES[machine]():
                verdict = assert_replay_matches_eager(scenario)
                if machine == "host":
                    assert_history_changes_no_bit(scenario)
        except Exception:
            self.failures += 1
            print(f'FAILED --machine "{machine}" --scenario "{scenario}"\n{traceback.format_exc(-4)}', flush=True)
        else:
            self.rounds, self.excused = self.rounds + verdict.rounds, self.excused + verdict.excused
            self.worst = max(self.worst, verdict.worst)

    def __str__(self) -> str:
        return (
            f"{self.algorithms.total()} scenarios, {self.failures} failed: {dict(self.algorithms)}\n"
            f"{self.rounds} rounds passed. In {self.excused}, eager PyTorch was as sensitive to rounding as replay "
            f"was far from it; the others used at most {self.worst:.0%} of the tolerance."
        )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--machine", choices=list(MACHINES))
    parser.add_argument("--scenario", type=ast.literal_eval)
    options = parser.parse_args()
    faulthandler.enable()
    torch.set_num_threads(1)
    machines, tally = [options.machine] if options.machine else list(MACHINES), Tally()
    with tempfile.TemporaryDirectory() as cache:
        os.environ["CANTER_CACHE_DIR"] = cache
        if options.scenario:
            tally.check(options.scenario, machines[0])
        waiting: list[dict[str, Any]] = []
        while not options.scenario and time.process_time() < 60 * options.minutes:
            done = tally.algorithms.total()
            waiting = waiting or generate(options.seed * 1_000_000 + done)
            tally.check(waiting.pop(0), machines[done % len(machines)])
    print(tally)
    return int(tally.failures > 0)


if __name__ == "__main__":
    sys.exit(main())
