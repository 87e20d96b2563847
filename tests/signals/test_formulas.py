"""Rewards and losses over three updates, against what the real ML-Agents gave for the same weights, steps and noise."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces

from benchmarks import mlagents_signals_peer as peer
from canter import replay
from canter.demonstrations import Demonstrations, Episode
from canter.replay.step import CPU
from canter.signals import RewardSignals, SignalBatch, as_signals
from canter.training.engine import Engine

SEEN = spaces.Box(-1, 1, (peer.SEEN,))
ACTIONS = spaces.Tuple([spaces.Box(-1, 1, (peer.CONTINUOUS,)), spaces.MultiDiscrete(peer.BRANCHES)])
THEIRS = json.loads((Path(__file__).parent / "mlagents.json").read_text())


def fixed_draw(kind, shape, like):
    if len(shape) == 1:  # which picks the expert's steps, in order
        return (torch.arange(shape[0]) + 0.5) / shape[0]
    return peer.noise(kind, shape) if kind == "normal" or shape[1] == peer.SEEN else torch.full(shape, 0.25)


@pytest.mark.parametrize("case", peer.CASES)
def test_a_signal_does_as_ml_agents_does(case, monkeypatch):
    monkeypatch.setattr(replay, "draw", fixed_draw)
    name, options = peer.CASES[case]
    options = options | {"learning_rate": peer.RATE, "network_settings": {"hidden_units": peer.UNITS}}
    if name == "gail":
        seen, numbers, choices, _ = peer.steps(2)
        episode = Episode(seen, (numbers, choices), np.zeros(peer.ROWS), terminated=True)
        options["demo_path"] = Demonstrations(SEEN, ACTIONS, [episode])
    signals, engine = RewardSignals(as_signals({name: options}), SEEN, ACTIONS), Engine("eager")
    signals.load_demonstrations()
    peer.set_weights(signals)
    if name == "rnd":
        peer.set_weights(signals.networks["rnd"].target, phase=1)
    seen, numbers, choices, ends = peer.steps(0)
    batch = SignalBatch(seen[:-1], signals.unit_actions((numbers, choices)), seen[1:], ends)

    for expected in THEIRS[case]:
        ours = {"rewards": engine.step("rewards", signals.rewards)(batch)[:, 0]}
        ours |= zip([each.tag for each in signals.statistics], signals.learn_from(engine, batch, CPU))
        assert ours.keys() == expected.keys()
        for tag, value in expected.items():
            np.testing.assert_allclose(ours[tag], value, rtol=1e-4, atol=1e-6, err_msg=tag)


def test_an_action_past_its_bounds_counts_as_clipped():
    acted = spaces.Box(np.float32([0, -np.inf]), np.float32([4, np.inf]))
    assert RewardSignals(as_signals({"extrinsic": {}}), SEEN, acted).unit_actions([[9, 9]]).tolist() == [[1, 9]]
