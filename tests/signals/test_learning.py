"""Short forms of benchmarks/reward_signals.py."""

import numpy as np
import pytest

from benchmarks.reward_signals import EXPLORERS, explore, imitate
from canter.demonstrations import record

MAZE = {"rows": ("S..#...G", "##.#.###", "...#...#", ".#####.#", ".......#"), "limit": 50}


def cells_visited(name):
    return len(np.unique(explore(EXPLORERS[name], 0, 10_000, **MAZE).rollout_buffer.observations))


@pytest.fixture(scope="module")
def by_plain_ppo():
    return cells_visited("plain")


@pytest.mark.parametrize("name", ["curiosity", "rnd"])
def test_an_exploring_signal_gets_further_into_a_maze_than_plain_ppo(name, by_plain_ppo):
    assert cells_visited(name) >= by_plain_ppo + 4


def test_gail_learns_an_experts_torque_though_the_environment_charges_for_it():
    expert = record(lambda _: np.array([1.5], np.float32), "Pendulum-v1", 3, seed=0)
    actions = imitate(expert, 0, 12_000).predict(expert.transitions().observations, deterministic=True)[0]
    assert actions.mean() > 0.75
