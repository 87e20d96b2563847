"""How close PPO under `canter learn` comes to ML-Agents' own trainer, and how far one option moves it.

    python -m benchmarks.mlagents_ppo --python ENV/bin/python

ENV is a Python 3.10 environment with mlagents 1.1.0. Both start from the same weights and get the same segments and
minibatch order, over three updates. Each works out its own statistics, probabilities, values and advantages. A gap is
the distance between their weights afterwards, as a share of the distance that ML-Agents' have moved.
"""

import argparse
import dataclasses
import json
import subprocess
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from canter.academy.learners.segments import SegmentBuffer
from tests.academy.learners.made_up import learner_for, segments

UPDATES = 3
CASES: dict[str, dict[str, Any]] = {
    "continuous": {"kind": "continuous"},
    "branched, with masks": {"kind": "branched"},
    "hybrid": {"kind": "hybrid"},
    "hybrid, normalised": {"kind": "hybrid", "network": {"normalize": True}},
    "hybrid, shared critic": {"kind": "hybrid", "shared_critic": True},
    "hybrid, with memory": {"kind": "hybrid", "memory": True},
}
CONTROLS = {"entropy_reduction": "sum", "advantage_scope": "minibatch", "advantage_std_ddof": 1, "value_clip": "max"}
CONTROLS |= {
    "ratio": "joint",
    "max_grad_norm": 0.5,
    "adam_eps": 1e-5,
    "clip_range": 0.15,
    "minibatch_remainder": "keep",
}


def weights_of(learner: Any) -> list[np.ndarray]:
    """In the order of `mlagents_ppo_peer.weights_of`."""
    policy, spec = learner.model.policy, learner.spec

    def body(extractor: Any, memory: str) -> list[Any]:
        return [*extractor.parameters(), *(getattr(policy, memory).parameters() if policy.is_recurrent else ())]

    sizes = [size for size in (spec.continuous, *spec.branches) if size]
    heads = zip(policy.action_net.weight.split(sizes), policy.action_net.bias.split(sizes))
    tensors = body(policy.pi_features_extractor, "lstm_actor") + [tensor for head in heads for tensor in head]
    tensors += [policy.log_std] if spec.continuous else []
    tensors += [] if policy.shared_critic else body(policy.vf_features_extractor, "lstm_critic")
    return [tensor.detach().numpy().copy() for tensor in (*tensors, *policy.value_net.parameters())]


def lesson(options: dict[str, Any], backend: str, changes: dict[str, Any]) -> tuple[dict[str, Any], Any]:
    """All that the peer needs, and our learner after it."""
    learner, orders, taken = learner_for(**options, backend=backend), [], []
    for name, value in changes.items():
        setattr(learner.model, name, value)
    first, shuffle = weights_of(learner), SegmentBuffer.shuffled_rows

    def noted(*arguments: Any) -> np.ndarray:
        orders.append(shuffle(*arguments))
        return orders[-1]

    # ML-Agents keeps one critic memory for all agents, and clears it only when an episode terminates.
    manner = {"agents": 1, "endings": ("goes on", "terminated")} if learner.memory_size else {}
    with mock.patch.object(SegmentBuffer, "shuffled_rows", noted):
        for segment in segments(learner, **manner):
            taken.append(segment._asdict())
            learner.take(segment)
            learner.update(learner.model.num_timesteps / learner.settings.max_steps)
            if len(orders) == UPDATES:
                break
    given = {"settings": dataclasses.asdict(learner.settings), "spec": dataclasses.asdict(learner.spec)}
    return given | {"weights": first, "segments": taken, "orders": orders}, learner


def flat(weights: list[Any]) -> np.ndarray:
    return np.concatenate([np.ravel(each) for each in weights])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--python", required=True, help="an interpreter that has mlagents")
    python = parser.parse_args().python
    runs = {f"{case}, {each}": lesson(CASES[case], each, {}) for case in CASES for each in ("replay", "eager")}
    for name, value in CONTROLS.items():
        runs[f"hybrid, eager, with {name}={value!r}"] = lesson(CASES["hybrid"], "eager", {name: value})
    asked = json.dumps([given for given, _ in runs.values()], default=lambda array: array.tolist())
    command = [python, str(Path(__file__).with_name("mlagents_ppo_peer.py"))]
    answers = subprocess.run(command, input=asked, stdout=subprocess.PIPE, text=True, check=True).stdout
    print("  weights   logs")
    for (label, (given, learner)), answer in zip(runs.items(), json.loads(answers.splitlines()[-1])):
        theirs = flat(answer["weights"])
        gap = np.linalg.norm(flat(weights_of(learner)) - theirs) / np.linalg.norm(flat(given["weights"]) - theirs)
        logs = max(np.abs(np.divide(learner.reported[tag], values) - 1).max() for tag, values in answer["logs"].items())
        print(f"{gap:9.1e}{logs:9.1e}  {label}")


if __name__ == "__main__":
    main()
