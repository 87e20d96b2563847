import copy
from unittest import mock

import numpy as np
import pytest
import sb3_contrib
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3_vec_env

from canter import TRPO
from canter.common import vec_env
from canter.common.distributions import kl_divergence
from canter.common.utils import flat_grad
from canter.trpo.region import fisher_product
from tests.training import twins as shared
from tests.training.twins import BACKENDS, CHOICE, PUSH, VECTOR, assert_alike, drifts, logged, reloaded, weights

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
SMALL = dict(batch_size=8, n_critic_updates=2, cg_max_steps=4)
CASES = {
    "discrete": dict(),
    "other numbers": dict(cg_damping=0.5, target_kl=0.2, line_search_shrinking_factor=0.5, normalize=True, gamma=0.9),
    "the last step refused": dict(target_kl=30.0, cg_damping=0.01, action_space=PUSH, line_search_max_iter=2),
    "box, raw advantages, subsampled": dict(action_space=PUSH, normalize_advantage=False, sub_sampling_factor=3),
    "multi-discrete": dict(action_space=spaces.MultiDiscrete([2, 3])),
    "multi-binary": dict(action_space=spaces.MultiBinary(3)),
    "squashed gSDE": dict(action_space=PUSH, use_sde=True, policy_kwargs=dict(squash_output=True, log_std_init=-1)),
    "images, one extractor": dict(
        observation_space=IMAGE, policy="CnnPolicy", policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=8))
    ),
    "dict, separate extractors": dict(
        observation_space=spaces.Dict(v=VECTOR, d=spaces.Discrete(3), i=IMAGE),
        policy="MultiInputPolicy",
        policy_kwargs=dict(share_features_extractor=False, features_extractor_kwargs=dict(cnn_output_dim=4)),
    ),
}


def small(algorithm=TRPO, env=None, **options):
    return shared.small(algorithm, env, **SMALL | options)


def twins(backend, observation_space=VECTOR, action_space=CHOICE, normalize=False, policy="MlpPolicy", **options):
    options = SMALL | dict(n_steps=8, seed=0) | options
    options["policy_kwargs"] = dict(net_arch=[8]) | options.get("policy_kwargs", {})
    pair = []
    for cls, library, own in [(TRPO, vec_env, dict(backend=backend)), (sb3_contrib.TRPO, sb3_vec_env, {})]:
        env = drifts(observation_space, action_space, library=library)
        pair.append(cls(policy, library.VecNormalize(env) if normalize else env, **copy.deepcopy(options), **own))
    pair[1].policy.load_state_dict(pair[0].policy.state_dict())
    return pair


def learn_alike(ours, peer):
    def first_guess(like):  # from the copy of our generator that the peer shuffles with
        return torch.from_numpy(np.random.permutation.__self__.standard_normal(like.shape, np.float32))

    with mock.patch.object(torch, "randn_like", first_guess):
        shared.learn_alike(ours, peer, steps=32)


def actor_weights(model):
    return torch.cat([p.detach().flatten() for name, p in model.policy.named_parameters() if "value" not in name])


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_training_equals_the_peers(case, backend):
    ours, peer = twins(backend, **CASES[case])
    before = actor_weights(ours)
    learn_alike(ours, peer)
    assert_alike(ours, peer, atol=1e-5)
    assert logged(ours)["train/is_line_search_success"] == (case != "the last step refused")
    assert (actor_weights(ours) - before).abs().max() > 5e-3
    assert [p.grad is None for p in ours.policy.parameters()] == [p.grad is None for p in peer.policy.parameters()]


def test_assigned_numbers_take_effect_without_recording_again():
    ours, peer = twins("replay")
    learn_alike(ours, peer)
    for model in (ours, peer):
        model.target_kl, model.cg_damping, model.line_search_shrinking_factor = 0.3, 0.7, 0.4
    learn_alike(ours, peer)
    assert ours.backend_report().pieces["trust region"].recordings == 1
    for model in (ours, peer):
        model.cg_max_steps, model.n_critic_updates = 1, 1
    learn_alike(ours, peer)
    assert_alike(ours, peer, atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_overridden_hessian_vector_product_is_used(backend):
    class Stiffer(TRPO):
        def hessian_vector_product(self, params, grad_kl, vector, retain_graph=True):
            return super().hessian_vector_product(params, grad_kl, vector, retain_graph) + 0.4 * vector

    stiffer, damped = small(Stiffer, backend=backend).learn(16), small(cg_damping=0.5, backend=backend).learn(16)
    np.testing.assert_allclose(weights(stiffer), weights(damped), atol=1e-5)


def test_the_fisher_product_of_mixed_actions_is_the_hessians():
    space = spaces.Dict(push=PUSH, choice=CHOICE, switches=spaces.MultiBinary(2))
    policy = small(env=drifts(action_space=space), backend="eager").learn(32).policy
    actor = [p for name, p in policy.named_parameters() if "value" not in name]
    observations, vector = torch.randn(5, 3), torch.randn(sum(p.numel() for p in actor))
    with torch.no_grad():
        old = policy.get_distribution(observations)
    new = policy.get_distribution(observations)
    slope = flat_grad(kl_divergence(new, old).mean(), actor, create_graph=True, retain_graph=True)
    expected = flat_grad(slope @ vector, actor, retain_graph=True)
    torch.testing.assert_close(fisher_product(new, 5, actor)(vector), expected)


def test_mixed_actions_replay_as_they_run_eagerly():
    space = spaces.Tuple([PUSH, CHOICE])
    replayed, eager = (small(env=drifts(action_space=space), backend=backend).learn(16) for backend in BACKENDS)
    np.testing.assert_allclose(weights(replayed), weights(eager), atol=1e-5)
    assert 0 < logged(replayed)["train/kl_divergence_loss"] < 0.01


@pytest.mark.parametrize("frozen", ["log_std", "policy_net", "log_std action_net policy_net", "value_net"])
def test_frozen_parameters_stay_and_the_rest_learn(frozen):
    model = small(env=drifts(action_space=PUSH), backend="eager")
    for name, parameter in model.policy.named_parameters():
        parameter.requires_grad_(not any(part in name for part in frozen.split()))
    before = copy.deepcopy(dict(model.policy.named_parameters()))
    model.learn(32)
    for name, parameter in model.policy.named_parameters():
        assert parameter.requires_grad == before[name].requires_grad == (not parameter.equal(before[name])), name


def test_freezing_in_mid_run_takes_effect_on_replay():
    replayed, eager = (small(backend=backend).learn(16) for backend in BACKENDS)
    for model in (replayed, eager):
        model.policy.mlp_extractor.requires_grad_(False)
        model.learn(16)
    np.testing.assert_allclose(weights(replayed), weights(eager), atol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_nan_reward_raises_and_leaves_the_weights(backend):
    model = small(backend=backend).learn(16)
    before = weights(model)
    model.rollout_buffer.advantages[3] = np.nan
    with pytest.raises(ValueError, match="gradient is not finite"):
        model.train()
    assert np.array_equal(weights(model), before)


def test_no_iterations_leave_that_network_alone():
    model = small(line_search_max_iter=0, cg_max_steps=0, n_critic_updates=0)
    before = weights(model)
    assert np.array_equal(weights(model.learn(16)), before)
    assert logged(model)["train/is_line_search_success"] == 0


def test_a_loaded_model_has_its_options_and_learns_on():
    model = small(target_kl=lambda progress: 0.01 + progress, cg_damping=0.3).learn(16)
    loaded = reloaded(model, env=drifts())
    assert np.array_equal(weights(loaded), weights(model))
    assert (loaded.cg_damping, loaded.target_kl(0.5), loaded.cg_max_steps) == (0.3, pytest.approx(0.51), 4)
    assert not actor_weights(loaded.learn(16)).equal(actor_weights(model))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(policy="MlpLstmPolicy"), "neither a recurrent policy"),
        (dict(target_kl=None), "target_kl must be"),
        (dict(cg_damping=-1), "cg_damping must be"),
        (dict(cg_max_steps=2.5), "cg_max_steps must be"),
        (dict(sub_sampling_factor=0), "sub_sampling_factor must be"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        small(**options)


def test_an_extra_loss_is_refused_and_not_ignored():
    with pytest.raises(TypeError, match="extra_loss"):
        small(type("Extra", (TRPO,), {"extra_loss": lambda *_: 1.0}))
