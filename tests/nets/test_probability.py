"""`action_probability`, against counts of sampled actions and densities worked out by hand."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import DQN, PPO, SAC, TD3, MaskablePPO
from tests.training.twins import PUSH, VECTOR, Drift, small

OBS = np.float32([0.5, -1, 0.2])
WIDE = spaces.Box(1, 5, (1,), np.float32)


def opinionated(algorithm, space, **options):
    model = small(algorithm, Drift(VECTOR, space), backend="eager", **options)
    torch.nn.init.normal_(model.policy.action_net.bias, std=0.7)
    return model


def samples(model, **options):
    return model.predict(np.tile(OBS, (8192, 1)), **options)[0]


def test_discrete():
    model = opinionated(PPO, spaces.Discrete(3, start=5))
    chances = model.action_probability(OBS)
    np.testing.assert_allclose(chances, np.bincount(samples(model) - 5) / 8192, atol=0.02)
    np.testing.assert_allclose(model.action_probability(OBS, logp=True), np.log(chances), atol=1e-6)
    np.testing.assert_allclose(model.action_probability([OBS, OBS], [7, 5]), chances[[2, 0], None], atol=1e-6)
    assert model.action_probability(OBS, 6, True).tolist() == pytest.approx([np.log(chances[1])])
    masked = model.action_probability(OBS, action_masks=[1, 0, 1])
    np.testing.assert_allclose(masked, chances * [1, 0, 1] / (1 - chances[1]), atol=1e-6)
    with pytest.raises(ValueError, match="for each of 1 observations"):
        model.action_probability(OBS, [5, 6])


@pytest.mark.parametrize("algorithm", [PPO, MaskablePPO])
def test_switches(algorithm):
    model = opinionated(algorithm, spaces.MultiBinary(2))
    on = model.action_probability(OBS)
    np.testing.assert_allclose(on, samples(model).mean(axis=0), atol=0.02)
    assert model.action_probability(OBS, [1, 0]).item() == pytest.approx(on[0] * (1 - on[1]))


def test_nested_actions():
    model = opinionated(PPO, spaces.Dict(pick=spaces.MultiDiscrete([2, 3]), push=PUSH))
    described = model.action_probability(OBS)
    (first, second), (mean, deviation) = described["pick"], described["push"]
    density = np.exp(-0.5 * (mean / deviation) ** 2) / deviation / np.sqrt(2 * np.pi)
    likelihood = model.action_probability(OBS, {"pick": [1, 2], "push": [0, 0]}).item()
    assert likelihood == pytest.approx(first[1] * second[2] * density.prod(), rel=1e-5)


def test_a_squashed_density_is_over_the_environments_actions():
    model, grid = SAC("MlpPolicy", Drift(VECTOR, WIDE), seed=0, backend="eager"), np.arange(0.5005, 5.5, 0.001)
    density = model.action_probability(np.tile(OBS, (len(grid), 1)), grid).ravel()
    assert density.sum() / 1000 == pytest.approx(1, abs=0.01)
    assert density[grid < 2].sum() / 1000 == pytest.approx((samples(model) < 2).mean(), abs=0.02)


def test_a_recurrent_policys_probabilities_follow_its_state():
    model = opinionated(PPO, PUSH, policy="MlpGruPolicy", policy_kwargs=dict(lstm_hidden_size=4))
    state = (np.ones((1, 1, 4)),)
    for start in (False, True):
        mean, _ = model.action_probability(OBS, state=state, episode_start=[start])
        np.testing.assert_allclose(mean.clip(-1, 1), model.predict(OBS, None if start else state, None, True)[0])


def test_value_based_and_deterministic_models():
    model = DQN("MlpPolicy", Drift(), backend="eager")
    values = model.q_net(torch.tensor(OBS)[None])[0].detach()
    np.testing.assert_allclose(model.action_probability(OBS), values.softmax(0), atol=1e-6)
    with pytest.raises(ValueError, match="deterministic"):
        TD3("MlpPolicy", Drift(VECTOR, PUSH)).action_probability(OBS)
