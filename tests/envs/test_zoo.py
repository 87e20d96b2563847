"""The RL Zoo's wrappers, step by step against its own."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from canter.envs import zoo
from canter.experiment.environments import resolve_env
from tests import oracles


class Reach(gym.Env):
    def __init__(self):
        self.observation_space = spaces.Dict({key: spaces.Box(-9, 9, (2,)) for key in ("observation", "desired_goal")})
        self.action_space = spaces.Box(-1, 1, (2,))

    def reset(self, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.step(np.zeros(2, np.float32))[0], {}

    def step(self, action):
        self.steps += 1
        seen = {key: self.np_random.random(2, np.float32) + action for key in self.observation_space.spaces}
        return seen, float(action[0]), False, self.steps > 9, {"is_success": action[0] > 0}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -np.abs(achieved_goal - desired_goal).sum(-1)


class Screen(Reach):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Box(0, 255, (12, 16, 3), np.uint8)

    def step(self, action):
        return self.np_random.integers(0, 255, (12, 16, 3), np.uint8), 0.0, False, False, {}


def pendulum():
    return gym.make("Pendulum-v1", max_episode_steps=11)


def trajectory(env):
    env.action_space.seed(0)
    np.random.seed(0)
    steps = [env.reset(seed=0)]
    for _ in range(40):
        steps.append(step := env.step(env.action_space.sample()))
        if step[2] or step[3]:
            steps.append(env.reset())
    return steps


@pytest.mark.parametrize(
    ("name", "make", "arguments"),
    [
        ("FrameSkip", pendulum, {}),
        ("FrameSkip", lambda: gym.make("CartPole-v1"), {"skip": 3}),
        ("HistoryWrapper", pendulum, {}),
        ("HistoryWrapper", pendulum, {"horizon": 1}),
        ("HistoryWrapper", pendulum, {"horizon": 5}),
        ("HistoryWrapperObsDict", Reach, {"horizon": 3}),
        ("YAMLCompatResizeObservation", Screen, {"shape": [6, 4]}),
        ("TruncatedOnSuccessWrapper", Reach, {}),
        ("TruncatedOnSuccessWrapper", Reach, {"reward_offset": 0.5, "n_successes": 2}),
        ("ActionNoiseWrapper", pendulum, {"noise_std": 0.5}),
        ("ActionSmoothingWrapper", pendulum, {"smoothing_coef": 0.7}),
        ("DelayedRewardWrapper", pendulum, {}),
        ("DelayedRewardWrapper", pendulum, {"delay": 4}),
        ("MaskVelocityWrapper", pendulum, {}),
        ("MaskVelocityWrapper", lambda: gym.make("LunarLander-v3"), {}),
    ],
)
def test_a_wrapper_steps_as_the_zoos_does(name, make, arguments):
    ours, theirs = (getattr(module, name)(make(), **arguments) for module in (zoo, oracles.zoo("wrappers")))
    assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
    np.testing.assert_equal(trajectory(ours), trajectory(theirs))


def test_the_offset_is_in_the_rewards_that_hindsight_computes():
    env = zoo.TruncatedOnSuccessWrapper(gym.wrappers.TimeLimit(Reach(), 5), reward_offset=1)
    assert env.compute_reward(np.array([[0.0, 1.0]]), np.array([[2.0, 1.0]]), [{}]).tolist() == [-1]


@pytest.mark.parametrize("env_id", oracles.zoo("wrappers").MaskVelocityWrapper.velocity_indices)
def test_an_id_with_no_velocities_is_the_masked_environment(env_id):
    ours = gym.make(resolve_env(env_id.replace("-v", "NoVel-v")))
    theirs = oracles.zoo("wrappers").MaskVelocityWrapper(gym.make(env_id))
    assert ours.spec.max_episode_steps == gym.spec(env_id).max_episode_steps
    np.testing.assert_equal(trajectory(ours), trajectory(theirs))
