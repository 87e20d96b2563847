import warnings

import numpy as np
import pytest
from gymnasium import spaces

from canter.common.env_checker import check_env
from canter.common.envs import BitFlippingEnv
from tests.envs.samples import MIXED, Clock, Sampler

GOOD = np.zeros(2, np.float32)


@pytest.mark.parametrize(
    "result, message",
    [
        ((GOOD, 0.0, False, {}), "4 values"),
        ((GOOD[:1], 0.0, False, False, {}), r"actual shape: \(1,\)"),
        ((np.zeros(2), 0.0, False, False, {}), "actual dtype: float64"),
        ((np.float32([0, 2e3]), 0.0, False, False, {}), r"obs\[1\] <= 1000.0, actual value: 2000"),
        ((np.float32([np.nan, 0]), 0.0, False, False, {}), "actual value: nan"),
        (([0.0, 0.0], 0.0, False, False, {}), "numpy array"),
        ((GOOD, np.ones(1), False, False, {}), "reward"),
        ((GOOD, 0.0, 1, False, {}), "terminated"),
        ((GOOD, 0.0, False, False, None), "info"),
    ],
)
def test_a_bad_step_is_explained(result, message):
    env = Clock()
    env.step = lambda _: result
    with pytest.raises(AssertionError, match=message):
        check_env(env)


def test_a_bad_nested_leaf_is_named():
    env = Sampler(MIXED)
    env.observe = lambda: MIXED.sample() | {"use": (7, np.int8([0, 1]))}
    with pytest.raises(AssertionError, match=r"key=use\.0"):
        check_env(env, warn=False)


@pytest.mark.parametrize(
    "observations, actions, message",
    [
        (spaces.Box(0, 255, (20, 20, 3), np.uint8), spaces.Discrete(2), "36x36"),
        (spaces.Box(0, 255, (40, 40, 3)), spaces.Discrete(2), "uint8"),
        (spaces.Discrete(2), spaces.Box(0, 9, (1,)), "symmetric"),
        (spaces.Sequence(spaces.Discrete(2)), spaces.Discrete(2), "Sequence.*not supported"),
        (spaces.Discrete(2, start=1), spaces.Discrete(2), "work in canter"),
    ],
)
def test_what_would_hurt_draws_a_warning(observations, actions, message):
    with pytest.warns(UserWarning, match=message):
        check_env(Sampler(observations, actions))


def test_canters_own_spaces_pass_quietly_when_portability_is_not_asked_for():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check_env(Sampler(MIXED, MIXED), portable=False)
    assert not caught


def test_a_goal_reward_must_be_vectorized():
    env = BitFlippingEnv()
    env.compute_reward = lambda *_: np.float32(-1)
    with pytest.raises(AssertionError, match="vectorized"):
        check_env(env)
