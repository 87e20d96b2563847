import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import DDPG, DQN, QRDQN, SAC, TD3
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.common.noise import (
    AdaptiveParamNoiseSpec,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)
from canter.common.vec_env import SubprocVecEnv
from tests.off_policy.small import small
from tests.training.twins import weights


class Still(gym.Env):
    """Always looks the same, for episodes of 4 steps, and keeps the actions that it is given."""

    observation_space = spaces.Box(-1, 1, (3,), np.float32)

    def __init__(self, action_space=None):
        self.action_space, self.actions = action_space or spaces.Box(0, 10, (2,), np.float32), []

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.full(3, 0.5, np.float32), {}

    def step(self, action):
        self.actions.append(np.array(action))
        return np.full(3, 0.5, np.float32), 0.0, False, len(self.actions) % 4 == 0, {}


class Turnstile(gym.Env):
    """On step t of its 4, action t % 3 + 1 is forbidden, and an error."""

    observation_space = spaces.Box(0, 4, (3,), np.float32)

    def __init__(self):
        self.action_space = spaces.Discrete(3, start=1)

    def allowed(self):
        return np.arange(3) != self.t % 3

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros(3, np.float32), {"action_mask": self.allowed()}

    def step(self, action):
        assert self.allowed()[action - 1]
        self.t += 1
        return np.full(3, self.t, np.float32), float(action), False, self.t == 4, {"action_mask": self.allowed()}


class AskedTurnstile(Turnstile):
    def action_masks(self):
        return self.allowed()

    def step(self, action):
        return *super().step(action)[:4], {}


@pytest.mark.parametrize(
    ("algorithm", "env", "vec_env_cls"),
    [
        (DQN, AskedTurnstile, None),
        (DQN, AskedTurnstile, SubprocVecEnv),
        (QRDQN, Turnstile, None),
        (SAC, Turnstile, None),
    ],
)
def test_masks_hold_when_acting_in_the_buffer_and_in_evaluation(algorithm, env, vec_env_cls):
    start = dict(vec_env_kwargs={"start_method": "fork"}) if vec_env_cls else {}
    envs = make_vec_env(env, 2, vec_env_cls=vec_env_cls, **start)
    model = small(algorithm, envs, use_masking=True, learning_starts=16).learn(30).learn(80)
    envs.close()
    batch = model.replay_buffer.sample(400)
    for obs, masks in [(batch.observations, batch.action_masks), (batch.next_observations, batch.next_action_masks)]:
        assert torch.equal(masks, torch.arange(3) != obs[:, :1] % 3)
    assert (batch.next_observations == 4).any()  # the state that a time limit hides

    evaluate_policy(model, make_vec_env(env, 3), 6, deterministic=False)
    model.exploration_rate, obs = 0.5, np.zeros((3, 3), np.float32)
    for deterministic in (True, *[False] * 8):
        assert model.predict(obs, deterministic=deterministic, action_masks=np.eye(3))[0].tolist() == [1, 2, 3]
        assert model.predict(obs[0], deterministic=deterministic, action_masks=[0, 1, 0])[0] == 2


def test_bad_masking_is_named():
    with pytest.raises(ValueError, match="action_masks"):
        small(DQN, use_masking=True).learn(4)
    with pytest.raises(ValueError, match="use_masking=True is for Discrete"):
        small(SAC, use_masking=True)
    for mask, message in [([1, 0], "3 entries"), ([0, 0, 0], "allows no action")]:
        with pytest.raises(ValueError, match=message):
            small(DQN).predict(np.zeros(3), deterministic=True, action_masks=mask)


def test_epsilon_is_the_share_of_random_actions():
    env = Still(spaces.Discrete(4))
    model = small(DQN, env, exploration_initial_eps=0.4, exploration_final_eps=0.4, gradient_steps=0).learn(1500)
    best = model.predict(env.reset()[0], deterministic=True)[0]
    assert np.mean(np.array(env.actions) != best) == pytest.approx(0.3, abs=0.04)
    model.exploration_final_eps = model.exploration_initial_eps = 0.0
    model.learn(50, reset_num_timesteps=False)
    assert (np.array(env.actions[-49:]) == best).all()


def test_action_noise_acts_on_scaled_actions_and_is_clipped():
    env = Still()
    noise = NormalActionNoise(np.array([0.2, 5.0]), np.zeros(2))
    model = small(TD3, env, action_noise=noise, learning_starts=0, gradient_steps=0).learn(3)
    plain = model.predict(env.reset()[0])[0]
    np.testing.assert_allclose(env.actions, [[plain[0] + 1, 10]] * 3, atol=1e-5)
    np.testing.assert_allclose(model.replay_buffer.actions[:3, 0], np.array(env.actions) / 5 - 1, atol=1e-6)


def test_each_environments_walk_restarts_with_its_own_episode():
    class Short(Still):
        def step(self, action):
            return *super().step(action)[:3], len(self.actions) % 2 == 0, {}

    kinds, walk = iter([Still, Short]), OrnsteinUhlenbeckActionNoise(np.ones(2), np.zeros(2), theta=0.1, dt=1)
    envs = make_vec_env(lambda: next(kinds)(), 2)
    model = small(DDPG, envs, action_noise=walk, learning_starts=0, gradient_steps=0).learn(10)
    assert isinstance(model.action_noise, VectorizedActionNoise)
    plain = model.policy.scale_action(model.predict(np.full(3, 0.5))[0])[0]
    expected = 1 - 0.9 ** np.array([[1, 1], [2, 2], [3, 1], [4, 2], [1, 1]])
    np.testing.assert_allclose(model.replay_buffer.actions[:5, :, 0] - plain, expected, atol=1e-5)


def test_noise_has_the_deviation_that_it_was_given():
    np.random.seed(0)
    normal, walk = NormalActionNoise(np.zeros(2), np.array([0.1, 2])), OrnsteinUhlenbeckActionNoise([0], [3], 0, 0.25)
    np.testing.assert_allclose(np.std([normal() for _ in range(4000)], axis=0), [0.1, 2], rtol=0.05)
    assert np.diff([walk()[0] for _ in range(4000)]).std() == pytest.approx(1.5, rel=0.05)


def test_parameter_noise_lasts_for_an_episode_and_leaves_the_weights_alone():
    env = Still()
    model = small(TD3, env, param_noise=True, learning_starts=0, gradient_steps=0)
    before, plain = weights(model), model.predict(env.reset()[0])[0]
    model.learn(20)
    episodes = np.array(env.actions).reshape(5, 4, 2)
    assert np.ptp(episodes, axis=1).max() == 0 and len({*episodes[:, 0, 0], plain[0]}) == 6
    assert np.array_equal(before, weights(model)) and np.array_equal(plain, model.predict(env.reset()[0])[0])
    assert model.backend_report().pieces["act"].recordings == 1


@pytest.mark.parametrize("first", [1e-3, 3.0])
def test_parameter_noise_adapts_to_the_wanted_change_of_actions(first):
    env, spec = Still(), AdaptiveParamNoiseSpec(first, 0.05, adoption_coefficient=1.1, interval=1)
    model = small(DDPG, env, param_noise=spec, learning_rate=0.0).learn(320)
    moved = (np.array(env.actions[120:]) - model.predict(env.reset()[0])[0]) / 5
    assert 0.03 < np.sqrt(np.mean(moved**2)) < 0.09


def test_parameter_noise_for_dqn_aims_at_the_divergence_of_epsilon_greedy():
    model = small(DQN, param_noise=True)
    model.exploration_rate = 0.3
    plain, perturbed = torch.tensor([[0.5, 0.25, 0.25]]).log(), torch.tensor([[0.25, 0.5, 0.25]]).log() + 7
    assert model._action_distance(plain, perturbed, None) == pytest.approx((0.25 * np.log(2), -np.log(0.8)), rel=1e-5)
