import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers as peer

from canter.common.buffers import DictRolloutBuffer, RolloutBuffer
from tests.training.twins import CHOICE, PUSH, VECTOR


@pytest.fixture(params=["replay", "eager"], autouse=True)
def backend(request, monkeypatch):
    monkeypatch.setenv("CANTER_BACKEND", request.param)


@pytest.mark.parametrize(("worth_when_cut_short", "first_two"), [(2, [1.868, 1.4]), (0, [0.572, -0.4])])
def test_advantages_equal_those_worked_out_by_hand(worth_when_cut_short, first_two):
    buffer = RolloutBuffer(6, VECTOR, CHOICE, gamma=0.9, gae_lambda=0.8)
    rewards, values = [1, 0.9 * worth_when_cut_short, 2, -1, 0.5, 1], [0.5, 0.4, 1, 0.2, -0.3, 0.6]
    for reward, value, start in zip(rewards, values, [1, 0, 1, 0, 1, 0]):
        buffer.add(np.zeros((1, 3)), np.zeros(1), reward, start, torch.tensor([[value]]), torch.tensor(0.0))
    buffer.compute_returns_and_advantage(torch.tensor([[0.7]]), np.array([False]))
    expected = np.array([*first_two, 0.316, -1.2, 2.0816, 1.03])
    np.testing.assert_allclose(buffer.advantages[:, 0], expected, atol=1e-6)
    np.testing.assert_allclose(buffer.returns[:, 0], expected + values, atol=1e-6)


def filled(cls, observation_space, action_space):
    buffer, random = cls(5, observation_space, action_space, "cpu", 0.8, 0.9, 3), np.random.default_rng(0)
    for space in (observation_space, action_space):
        space.seed(0)
    for _ in range(5):
        rows = [observation_space.sample() for _ in range(3)]
        obs = {k: np.array([r[k] for r in rows]) for k in rows[0]} if isinstance(rows[0], dict) else np.array(rows)
        actions = np.array([action_space.sample() for _ in range(3)])
        value, log_prob = torch.from_numpy(random.random((2, 3), np.float32))
        buffer.add(obs, actions, random.random(3), random.random(3) < 0.3, value[:, None], log_prob)
    buffer.compute_returns_and_advantage(torch.ones(3, 1), np.array([True, False, False]))
    return buffer


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (VECTOR, CHOICE),
        (spaces.Discrete(4), PUSH),
        (spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)),
        (spaces.Dict(a=spaces.Box(0, 255, (2, 2), np.uint8), b=CHOICE), spaces.MultiDiscrete([2, 3])),
    ],
)
def test_minibatches_equal_the_peers_in_value_shape_and_dtype(observation_space, action_space):
    cls = DictRolloutBuffer if isinstance(observation_space, spaces.Dict) else RolloutBuffer
    epochs = []
    for buffer_class in (cls, getattr(peer, cls.__name__)):
        buffer = filled(buffer_class, observation_space, action_space)
        np.random.seed(0)
        epochs.append([batch._asdict() for batch in buffer.get(4)])
    assert [len(batch["returns"]) for batch in epochs[0]] == [4, 4, 4, 3]
    torch.testing.assert_close(*epochs)


def test_a_part_filled_rollout_is_not_sampled():
    with pytest.raises(AssertionError, match="0 of 5 steps"):
        next(RolloutBuffer(5, VECTOR, CHOICE).get())


def test_actions_that_float32_would_confuse_are_refused():
    with pytest.raises(ValueError, match="cannot tell apart"):
        RolloutBuffer(5, VECTOR, spaces.Discrete(2, start=2**30))
