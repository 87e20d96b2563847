import types
from types import SimpleNamespace

import numpy as np
import pytest
from gymnasium import spaces
from stable_baselines3.common import preprocessing as peer

from canter.common.utils import check_for_correct_spaces
from canter.envs import spaces as facts
from canter.envs.batching import is_vectorized_observation
from canter.envs.keyed import dict_to_obs, obs_space_info
from canter.envs.structure import leaves, stack, unstack, with_leaves
from tests.envs.samples import MIXED, NESTED, assert_close

PLAIN = [
    spaces.Box(0, 255, (8, 8, 3), np.uint8),
    spaces.Box(0, 255, (5, 8, 8), np.uint8),
    spaces.Box(0, 9, (8, 8, 3), np.uint8),
    spaces.Box(0, 255, (8, 8, 3)),
    spaces.Box(-1, 1, (2, 3)),
    spaces.Discrete(4),
    spaces.MultiDiscrete([2, 5]),
    spaces.MultiBinary(3),
]


@pytest.mark.parametrize("space", PLAIN, ids=str)
def test_sizes_and_image_tests_agree_with_the_peer(space):
    for name in ("get_obs_shape", "get_flattened_obs_dim", "get_action_dim", "is_image_space"):
        assert getattr(facts, name)(space) == getattr(peer, name)(space)
    for flags in [(True, False), (False, True), (True, True)]:
        assert facts.is_image_space(space, *flags) == peer.is_image_space(space, *flags)


def test_nested_and_grid_spaces_have_sizes():
    assert facts.get_action_dim(MIXED) == 2 + 1 + 2
    assert facts.get_action_dim(spaces.MultiDiscrete([[2, 3], [4, 5], [2, 2]])) == 6
    assert facts.get_obs_shape(MIXED) == {"move": (2,), "use": ((1,), (2,))}
    with pytest.raises(NotImplementedError, match="Text"):
        facts.get_obs_shape(spaces.Dict(note=spaces.Text(3)))


def test_a_batch_is_nested_like_its_space_and_splits_back():
    values = [NESTED.sample() for _ in range(3)]
    batch = stack(NESTED, values)
    assert [path for path, _ in leaves(NESTED)] == [("arm", 0), ("arm", 1, "camera"), ("speed",)]
    assert batch["arm"][1]["camera"].shape == (3, 9, 8, 3)
    assert_close(unstack(NESTED, batch, 3), values)
    assert is_vectorized_observation(batch, NESTED)
    assert not is_vectorized_observation(values[0], NESTED)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"speed": np.zeros((1, 3))}, "mix of vectorized"),
        ({"speed": np.zeros(4)}, r"\(4,\).*speed"),
        ({"arm": ()}, "lacks"),
    ],
)
def test_an_observation_that_fits_neither_way_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        is_vectorized_observation(NESTED.sample() | change, NESTED)


def test_replacing_a_leaf_keeps_the_order_of_keys():
    space = spaces.Dict([("z", spaces.Discrete(2)), ("a", spaces.Discrete(3))])
    assert list(with_leaves(space, {("a",): spaces.Discrete(9)}).items()) == [
        ("z", space["z"]),
        ("a", spaces.Discrete(9)),
    ]


def test_images_are_transposed_only_where_that_makes_them_fit():
    space = spaces.Tuple([spaces.Box(0, 255, (3, 6, 5), np.uint8)])
    image = np.arange(90, dtype=np.uint8).reshape(6, 5, 3)
    assert_close(facts.maybe_transpose((image,), space), (np.moveaxis(image, 2, 0),))
    fitting = space[0].sample()
    assert facts.maybe_transpose(fitting, space[0]) is fitting


def test_mismatched_spaces_are_refused():
    with pytest.raises(ValueError, match="Action spaces do not match"):
        facts.check_for_correct_spaces(SimpleNamespace(observation_space=NESTED, action_space=NESTED), NESTED, MIXED)
    with pytest.raises(AssertionError, match="speed"):
        facts.check_shape_equal(NESTED, with_leaves(NESTED, {("speed",): spaces.Box(0, 1, (4,))}))
    with pytest.raises(NotImplementedError, match="arm"):
        facts.check_for_nested_spaces(NESTED)


def test_flat_keys_lead_back_to_the_nesting():
    keys, shapes, _ = obs_space_info(MIXED)
    assert keys == ["move", ("use", 0), ("use", 1)]
    assert dict_to_obs(MIXED, shapes) == {"move": (2,), "use": ((), (2,))}


def test_a_bound_at_the_largest_float_matches_an_infinite_one_and_no_other():
    def env(bound):
        seen = spaces.Dict(a=spaces.Tuple([spaces.Box(-bound, bound, (2,))]))
        return types.SimpleNamespace(observation_space=seen, action_space=spaces.Discrete(2))

    old = env(np.finfo(np.float32).max)
    check_for_correct_spaces(env(np.inf), old.observation_space, old.action_space)
    with pytest.raises(ValueError, match="Observation spaces do not match"):
        check_for_correct_spaces(env(1e38), old.observation_space, old.action_space)
