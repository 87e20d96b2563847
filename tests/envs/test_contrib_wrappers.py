import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from sb3_contrib.common import wrappers as peer

from canter.common.envs import (
    BitFlippingEnv,
    InvalidActionEnvDiscrete,
    InvalidActionEnvMultiBinary,
    InvalidActionEnvMultiDiscrete,
)
from canter.common.wrappers import ActionMasker, TimeFeatureWrapper


@pytest.mark.parametrize(
    ("kind", "size", "starts"),
    [
        (InvalidActionEnvDiscrete, 6, [0]),
        (InvalidActionEnvMultiDiscrete, [2, 4], [0, 2]),
        (InvalidActionEnvMultiBinary, 3, [0, 2, 4]),
    ],
)
def test_a_masked_env_forbids_as_many_as_asked_and_never_what_pays(kind, size, starts):
    def masks(seed):
        env, seen = kind(size, n_invalid_actions=2), []
        shown, _ = env.reset(seed=seed)
        for _ in range(20):
            mask = np.array(env.action_masks())
            assert mask.shape == (6,) and mask.sum() == 4 and mask[np.add(starts, shown)].all()
            seen.append(tuple(mask))
            shown, reward, *_ = env.step(shown)
            assert reward == 1
        return seen

    assert masks(0) == masks(0) != masks(1)
    with pytest.raises((AssertionError, ValueError), match="n_invalid_actions=6"):
        kind(size, n_invalid_actions=6)


def test_a_masker_calls_a_function_or_a_named_method_with_or_without_the_env():
    class Game(InvalidActionEnvDiscrete):
        def plain(self):
            return "plain"

        def given(self, env):
            return env

    env = gym.Wrapper(Game())
    assert [ActionMasker(env, how).action_masks() for how in ("plain", "given", lambda e: e)] == ["plain", env, env]
    with pytest.raises(ValueError, match="'ep_length' is neither"):
        ActionMasker(env, "ep_length")


@pytest.mark.parametrize("test_mode", [False, True])
def test_the_time_feature_is_the_peers(test_mode):
    ours, theirs = (
        kind(gym.make("Pendulum-v1", max_episode_steps=4), test_mode=test_mode)
        for kind in (TimeFeatureWrapper, peer.TimeFeatureWrapper)
    )
    assert ours.observation_space == theirs.observation_space
    for _ in range(2):
        np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0], strict=True)
        for _ in range(4):
            np.testing.assert_array_equal(ours.step([1.0])[0], theirs.step([1.0])[0], strict=True)


def test_the_time_feature_goes_into_a_goal_envs_observation_and_leaves_that_env_alone():
    space = spaces.Dict(observation=spaces.Box(0, 1, (2,)), goal=spaces.Discrete(2))
    inner = gym.wrappers.TransformObservation(BitFlippingEnv(2), lambda _: space.sample(), space)
    env = TimeFeatureWrapper(inner, max_steps=4)
    env.reset(seed=0)
    seen = env.step(0)[0]
    assert seen in env.observation_space and seen["observation"][-1] == 0.75
    assert inner.observation_space["observation"].shape == (2,)


@pytest.mark.parametrize("space", [spaces.Discrete(2), spaces.Box(0, 1, (2, 2)), spaces.Box(0, 9, (2,), np.int64)])
def test_the_time_feature_needs_a_vector_of_floats(space):
    with pytest.raises(AssertionError, match=r"1D Box|cannot hold"):
        TimeFeatureWrapper(gym.wrappers.TransformObservation(BitFlippingEnv(2), None, space))
