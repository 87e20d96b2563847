"""How close MA-POCA under `canter learn` comes to ML-Agents' own trainer, and how far one change moves it.

    python -m benchmarks.mlagents_poca --python ENV/bin/python

ENV is a Python 3.10 environment with mlagents 1.1.0. Both start from the same weights and get the same segments, of
groups of up to four that agents join and leave, and the same minibatch order, over three updates. Each works out its
own statistics, values, baselines, returns and advantages. A gap is the distance between their weights afterwards, as a
share of the distance that ML-Agents' have moved. The exit status is 1 if a gap that should be rounding is not.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.mlagents_ppo import UPDATES, flat, weights_of
from canter.academy.learners import poca
from canter.academy.learners.segments import SegmentBuffer
from tests.academy.learners.made_up_groups import poca_for, teach

CASES: dict[str, dict[str, Any]] = {
    "continuous": {"kind": "continuous"},
    "branched, with masks": {"kind": "branched"},
    "hybrid": {"kind": "hybrid"},
    "hybrid, normalised": {"kind": "hybrid", "network": {"normalize": True}},
    "hybrid, with memory": {"kind": "hybrid", "memory": True},
}
CONTROLS = {
    "the baseline's loss weighed as the value's": ("BASELINE_WEIGHT", 1.0),
    "the baseline not clipped": ("larger_value_error", lambda value, target, *_: (value - target).square()),
}
ROUNDING = 5e-3


def lesson(options: dict[str, Any], backend: str, values_the_departed: bool = False) -> tuple[dict[str, Any], Any]:
    """All that the peer needs, and our learner after it.

    :param values_the_departed: whether the peer counts an agent that has terminated in the group that outlives it.
    """
    learner, orders, shuffle = poca_for(**options, backend=backend), [], SegmentBuffer.shuffled_rows
    first = weights_of(learner)

    def noted(*arguments: Any) -> np.ndarray:
        orders.append(shuffle(*arguments))
        return orders[-1]

    with mock.patch.object(SegmentBuffer, "shuffled_rows", noted):
        segments = teach(learner, UPDATES)
    given = {"settings": dataclasses.asdict(learner.settings), "spec": dataclasses.asdict(learner.spec)}
    given["segments"] = [segment._asdict() | {"mates": segment.mates._asdict()} for segment in segments]
    return given | {"weights": first, "orders": orders, "values_the_departed": values_the_departed}, learner


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="an interpreter that has mlagents")
    python = parser.parse_args().python
    runs = {f"{case}, {each}": lesson(CASES[case], each) for case in CASES for each in ("replay", "eager")}
    alike = set(runs)
    for label, change in CONTROLS.items():
        with mock.patch.object(poca, *change):
            runs[f"hybrid, eager, with {label}"] = lesson(CASES["hybrid"], "eager")
    runs["hybrid, eager, with the departed valued by the peer"] = lesson(CASES["hybrid"], "eager", True)
    asked = json.dumps([given for given, _ in runs.values()], default=lambda array: array.tolist())
    command = [python, str(Path(__file__).with_name("mlagents_poca_peer.py"))]
    answers = subprocess.run(command, input=asked, stdout=subprocess.PIPE, text=True, check=True).stdout
    print("  weights   logs")
    missed = False
    for (label, (given, learner)), answer in zip(runs.items(), json.loads(answers.splitlines()[-1])):
        theirs = flat(answer["weights"])
        gap = np.linalg.norm(flat(weights_of(learner)) - theirs) / np.linalg.norm(flat(given["weights"]) - theirs)
        logs = max(np.abs(np.divide(learner.reported[tag], values) - 1).max() for tag, values in answer["logs"].items())
        print(f"{gap:9.1e}{logs:9.1e}  {label}")
        missed |= label in alike and not max(gap, logs) < ROUNDING
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
