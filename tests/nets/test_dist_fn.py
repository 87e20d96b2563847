import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import distributions as D

from canter import A2C, PPO, TRPO, RecurrentPPO
from canter.nets.actor_critic import ActorCriticPolicy
from canter.store.errors import UntrustedError

OBS = spaces.Box(-1, 1, (3,))
BOX = spaces.Box(np.float32([0, -4]), np.float32([10, 4]))


def policy(space, dist_fn=None, **options):
    torch.manual_seed(0)
    return ActorCriticPolicy(OBS, space, lambda _: 1e-3, dist_fn=dist_fn, ortho_init=False, **options)


def sharpened(logits):
    return D.Categorical(logits=3 * logits)


def narrowed(pair):
    loc, scale = pair
    return D.Independent(D.Normal(loc.tanh(), scale / 2), 1)


def squashed(pair):
    return D.TransformedDistribution(D.Normal(*pair), [D.TanhTransform()])


@pytest.mark.parametrize(
    ("space", "dist_fn"),
    [
        (spaces.Discrete(3, start=2), lambda logits: D.Categorical(logits=logits)),
        (spaces.Discrete(3), D.Categorical),
        (spaces.MultiDiscrete([3, 3], start=[1, -1]), lambda logits: D.Categorical(logits=logits.view(-1, 2, 3))),
        (spaces.MultiBinary(4), D.Bernoulli),
        (BOX, lambda pair: D.Normal(*pair)),
        (BOX, lambda pair: D.MultivariateNormal(pair[0], scale_tril=pair[1].diag_embed())),
    ],
)
def test_the_usual_family_given_as_a_function_judges_as_the_built_in_one(space, dist_fn):
    given, stock, obs = policy(space, dist_fn), policy(space), torch.randn(7, 3)
    actions = given(obs)[0]
    torch.testing.assert_close(given.evaluate_actions(obs, actions), stock.evaluate_actions(obs, actions))
    torch.testing.assert_close(given(obs, deterministic=True), stock(obs, deterministic=True))


def test_it_decides_samples_likelihoods_and_entropy():
    made = policy(spaces.Discrete(2), lambda logits: D.Categorical(probs=0 * logits + torch.tensor([0.1, 0.9])))
    actions, _, log_prob = made(obs := torch.zeros(4000, 3))
    assert actions.float().mean() == pytest.approx(0.9, abs=0.02)
    torch.testing.assert_close(log_prob.exp(), 0.1 + 0.8 * actions)
    assert made.evaluate_actions(obs, actions)[2][0].item() == pytest.approx(-0.1 * math.log(0.1) - 0.9 * math.log(0.9))


def test_a_transformed_family_acts_on_its_transformed_mode_and_has_no_entropy():
    made, obs = policy(BOX, squashed), torch.randn(5, 3)
    torch.testing.assert_close(made(obs, deterministic=True)[0], policy(BOX)(obs, deterministic=True)[0].tanh())
    assert made.evaluate_actions(obs, made(obs)[0])[2] is None


def test_scaled_actions_are_clipped_and_stretched(tmp_path):
    made = policy(BOX, scale_actions=True)
    made.save(tmp_path / "policy")
    for one in (made, ActorCriticPolicy.load(tmp_path / "policy")):
        assert one.to_env_actions(np.float32([[0.5, -3]])).tolist() == [[7.5, -4]]


@pytest.mark.parametrize(
    ("space", "dist_fn", "message"),
    [
        (spaces.Discrete(2), lambda probs: D.Categorical(probs=probs), "one argument, logits"),
        (spaces.Discrete(3), lambda probs: D.Categorical(probs), "one argument, logits"),
        (BOX, D.Normal, r"one argument, the pair \(loc, scale\)"),
        (BOX, lambda pair: pair[0], "not a Tensor"),
        (BOX, lambda pair: D.Categorical(logits=pair[0]), r"actions of shape \(5, 2\)"),
        (BOX, lambda pair: D.Independent(D.Normal(*pair), 2), "batch_shape"),
        (spaces.Tuple([BOX]), narrowed, "dist_fn is for one Box"),
    ],
)
def test_a_function_that_does_not_fit_is_refused_at_once(space, dist_fn, message):
    with pytest.raises((TypeError, ValueError), match=message):
        policy(space, dist_fn)


def test_logits_taken_for_probabilities_are_refused_without_pytorchs_own_check():
    with pytest.raises(ValueError, match=r"Categorical was given probs outside"):
        policy(spaces.Discrete(3), lambda logits: torch.distributions.Categorical(logits, validate_args=False))


def test_masks_and_state_dependent_noise_are_refused():
    with pytest.raises(ValueError, match="masks cannot be used with dist_fn"):
        policy(spaces.Discrete(2), sharpened).predict(np.zeros(3), action_masks=np.array([True, False]))
    with pytest.raises(ValueError, match="Give one of them"):
        policy(BOX, narrowed, use_sde=True)


@pytest.mark.parametrize(("env", "dist_fn"), [("CartPole-v1", sharpened), ("Pendulum-v1", narrowed)])
def test_it_replays_to_the_eager_result(env, dist_fn):
    options = dict(n_steps=16, seed=0, policy_kwargs=dict(dist_fn=dist_fn, net_arch=[]))
    replayed, eager = (A2C("MlpPolicy", env, backend=one, **options).learn(48) for one in ("replay", "eager"))
    np.testing.assert_allclose(replayed.policy.parameters_to_vector(), eager.policy.parameters_to_vector(), atol=1e-4)


@pytest.mark.parametrize("algorithm", [TRPO, RecurrentPPO])
def test_trust_regions_and_memory_take_it(algorithm):
    name, options = next(iter(algorithm.policy_aliases)), dict(n_steps=16, batch_size=16, backend="eager", seed=0)
    model = algorithm(name, gym.make("Pendulum-v1"), policy_kwargs=dict(dist_fn=narrowed), **options)
    before = model.policy.action_net.weight.clone()
    assert not torch.equal(model.learn(16).policy.action_net.weight, before)
    assert model.action_probability(np.zeros(3))[1] == pytest.approx(model.policy.log_std.exp().item() / 2)


def test_loading_it_takes_the_function_or_trust(tmp_path):
    model = PPO("MlpPolicy", "CartPole-v1", policy_kwargs=dict(dist_fn=sharpened, ortho_init=False), backend="eager")
    model.save(tmp_path / "model")
    with pytest.raises(UntrustedError, match=r"policy_kwargs\.dist_fn"):
        PPO.load(tmp_path / "model")
    for options in (dict(trust=True), dict(custom_objects=dict(dist_fn=sharpened))):
        loaded = PPO.load(tmp_path / "model", **options)
        np.testing.assert_array_equal(loaded.action_probability(np.ones(4)), model.action_probability(np.ones(4)))
