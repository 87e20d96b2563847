"""Every kind of space goes in as an observation and comes out as an action."""

import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch.testing import assert_close

from canter.common.policies import ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.common.preprocessing import get_action_dim, preprocess_obs
from canter.envs.structure import leaf_at, leaves, map_space, stack, unstack
from canter.nets.device import obs_as_tensor

VECTOR = spaces.Box(-1, 1, (2,))
HUGE = float(np.finfo(np.float32).max)
LEAVES = [
    spaces.Box(-1, 1, ()),
    spaces.Box(0.1, 0.3, (2, 3), np.float64),
    spaces.Box(-0.3, 0.3, (2,), np.float16),
    spaces.Box(-2, 3, (2,), np.int8),
    spaces.Box(1, 9, (2,), np.uint64),
    spaces.Box(0, 1, (2,), np.bool_),
    spaces.Discrete(3, start=-1),
    spaces.Discrete(1, start=7),
    spaces.MultiDiscrete([[2, 3], [3, 3]], start=[[5, 0], [0, -4]], dtype=np.int8),
    spaces.MultiBinary([2, 2]),
]
NESTED = [
    spaces.Tuple(LEAVES),
    spaces.Tuple([spaces.Discrete(2), spaces.Discrete(3)]),
    spaces.Dict({"arm.angle": VECTOR, "values": spaces.Tuple([LEAVES[0], spaces.Dict(a=LEAVES[6])]), "": LEAVES[8]}),
]


def policy_for(observation_space, action_space, cls=ActorCriticPolicy, **options):
    torch.manual_seed(0)
    return cls(observation_space, action_space, lambda _: 1e-3, net_arch=[8], **options)


def batch_of(space, rows):
    space.seed(0)
    return stack(space, [space.sample() for _ in range(rows)])


@pytest.mark.parametrize("space", LEAVES + NESTED, ids=str)
def test_predicted_actions_lie_in_the_space_with_its_dtypes(space):
    policy = policy_for(VECTOR, space, log_std_init=2.0)
    batch, _ = policy.predict(batch_of(VECTOR, 50))
    single, _ = policy.predict(VECTOR.sample())
    assert all(space.contains(map_space(lambda _, x: np.asarray(x), space, a)) for a in unstack(space, batch, 50))
    assert space.contains(single)
    for path, leaf in leaves(space):
        assert (leaf_at(batch, path).dtype, leaf_at(batch, path).shape) == (leaf.dtype, (50, *leaf.shape))


@pytest.mark.parametrize("space", LEAVES + NESTED, ids=str)
def test_actions_are_judged_alike_in_every_shape(space):
    policy, obs = policy_for(VECTOR, space), torch.rand(4, 2)
    actions, _, log_prob = policy(obs)
    assert actions.shape == (4, *((get_action_dim(space),) if space.shape is None else space.shape))
    assert log_prob.shape == (4,)
    for shaped in (actions, actions.float().reshape(4, -1)):
        assert_close(policy.evaluate_actions(obs, shaped)[1], log_prob)
    assert_close(policy.get_distribution(obs).log_prob(actions), log_prob)
    for wrong in (actions[:1], actions.reshape(4, -1).repeat(1, 2)):
        with pytest.raises(ValueError, match="one action for each observation"):
            policy.evaluate_actions(obs, wrong)


@pytest.mark.parametrize(
    "space, cls",
    [*((space, ActorCriticPolicy) for space in LEAVES + NESTED), *((s, MultiInputActorCriticPolicy) for s in NESTED)],
)
def test_features_are_gymnasiums_flattening_whether_acting_or_training(space, cls):
    policy, batch = policy_for(space, VECTOR, cls), batch_of(space, 3)
    rows = unstack(space, batch, 3)
    expected = torch.tensor(np.array([spaces.flatten(space, row) for row in rows])).float()
    stored = map_space(lambda leaf, x: x.astype(np.float32).reshape(3, *(leaf.shape or (1,))), space, batch)
    acting, training = obs_as_tensor(batch, "cpu"), obs_as_tensor(stored, "cpu")
    assert_close(preprocess_obs(acting, space), preprocess_obs(training, space))
    assert_close(policy.extract_features(acting), expected)
    assert policy.features_dim == expected.shape[1]
    together = policy.predict(batch, deterministic=True)[0]
    np.testing.assert_allclose([policy.predict(row, deterministic=True)[0] for row in rows], together, atol=1e-6)


@pytest.mark.parametrize("value", [-2, 2])
def test_a_discrete_observation_outside_its_space_is_named(value):
    policy = policy_for(spaces.Dict(card=spaces.Discrete(3, start=-1)), VECTOR, MultiInputActorCriticPolicy)
    with pytest.raises(RuntimeError, match=r"obs\['card'\] holds a value that is outside"):
        policy.predict({"card": value})


def test_an_action_outside_a_shifted_space_is_refused():
    policy = policy_for(VECTOR, spaces.Discrete(3, start=-1))
    with pytest.raises(ValueError, match="support"):
        policy.evaluate_actions(torch.zeros(1, 2), torch.tensor([2]))


def test_a_mixed_action_has_the_likelihood_and_entropy_of_its_parts():
    space = spaces.Tuple([spaces.Box(-1, 1, ()), spaces.Discrete(2, start=4), spaces.MultiBinary(1), VECTOR])
    policy = policy_for(VECTOR, space)
    policy.action_net.bias.data = torch.tensor([0.5, 0.0, math.log(3), math.log(4), -1.0, 2.0])
    policy.log_std.data = torch.tensor([2.0, 1.0, 3.0]).log()
    obs = torch.zeros(1, 2)
    assert policy(obs, deterministic=True)[0].tolist() == [[0.5, 5, 1, -1, 2]]
    _, log_prob, entropy = policy.evaluate_actions(obs, torch.tensor([[2.5, 4, 0, -1, 2]]))
    normalisers = math.log(6) + 1.5 * math.log(2 * math.pi)
    assert log_prob.item() == pytest.approx(-0.5 - normalisers + math.log(0.25 * 0.2), abs=1e-5)
    discrete = -sum(p * math.log(p) for p in (0.25, 0.75, 0.2, 0.8))
    assert entropy.item() == pytest.approx(1.5 + normalisers + discrete, abs=1e-5)


def test_integer_boxes_round_and_saturate_and_the_argument_is_untouched():
    actions = np.array([[-0.6, 1.6, 300.0, 1e30, -1e30]], np.float32)
    before = actions.copy()
    small = policy_for(VECTOR, spaces.Box(-128, 127, (5,), np.int8))
    assert small.to_env_actions(actions).tolist() == [[-1, 2, 127, 127, -128]]
    wide = policy_for(VECTOR, spaces.Box(-np.inf, np.inf, (5,), np.int64)).to_env_actions(actions)
    assert wide[0, 3] > 9 * 10**18 and wide[0, 4] < -9 * 10**18
    np.testing.assert_array_equal(actions, before)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("low, high", [(-HUGE, HUGE), (0, HUGE), (-np.inf, np.inf), (5, np.inf), (-np.inf, -5)])
def test_squashed_actions_stay_finite_and_distinct_under_extreme_bounds(low, high):
    space = spaces.Box(low, high, (1,))
    policy = policy_for(VECTOR, space, use_sde=True, squash_output=True)
    squashed = np.array([[-1], [0], [0.5], [1]], np.float32)
    actions = policy.to_env_actions(squashed)
    assert np.isfinite(actions).all() and all(space.contains(action) for action in actions)
    np.testing.assert_allclose(policy.scale_action(actions), squashed, atol=1e-6)


def test_half_precision_actions_do_not_overflow():
    policy = policy_for(VECTOR, spaces.Box(-np.inf, np.inf, (1,), np.float16))
    assert policy.to_env_actions(np.array([[1e6]], np.float32)).tolist() == [[65504]]


@pytest.mark.parametrize("options", [{}, dict(use_sde=True, squash_output=True)])
def test_bounds_changed_in_place_take_effect(options):
    policy, ones = policy_for(VECTOR, spaces.Box(-1, 1, (1,)), **options), np.ones((1, 1), np.float32)
    assert policy.to_env_actions(ones) == 1
    policy.action_space.high[:] = 0.25
    assert policy.to_env_actions(ones) == 0.25


def test_a_replaced_observation_space_takes_effect():
    policy = policy_for(spaces.Discrete(2), VECTOR)
    policy.observation_space = spaces.Discrete(2, start=5)
    assert policy.extract_features(torch.tensor([6])).tolist() == [[0, 1]]
