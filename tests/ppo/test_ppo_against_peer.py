"""Three whole iterations, from acting to the optimizer's state and the logs, beside Stable-Baselines3's."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import PPO
from tests.training.twins import BACKENDS, PUSH, VECTOR, assert_alike, learn_alike, logged, twins, weights

IMAGE = spaces.Box(0, 255, (36, 36, 1), np.uint8)
NARROW = spaces.Box(np.float32([0, -3]), np.float32([0.5, 1]))
CASES = {
    "discrete": dict(ent_coef=0.02, vf_coef=0.8, gamma=0.9, gae_lambda=0.7),
    "schedules": dict(learning_rate=lambda p: 1e-3 + 0.02 * p, clip_range=lambda p: 0.01 + 0.02 * p),
    "gradients left unclipped": dict(max_grad_norm=100),
    "normalised environment": dict(normalize=True),
    "box": dict(action_space=NARROW, ent_coef=0.02),
    "multi-discrete": dict(action_space=spaces.MultiDiscrete([2, 3]), ent_coef=0.02),
    "multi-binary": dict(action_space=spaces.MultiBinary(3), ent_coef=0.02),
    "gSDE": dict(action_space=PUSH, use_sde=True, sde_sample_freq=3, ent_coef=0.02),
    "squashed gSDE": dict(
        action_space=NARROW,
        use_sde=True,
        ent_coef=0.02,
        policy_kwargs=dict(squash_output=True, use_expln=True, full_std=False, log_std_init=-1),
    ),
    "clipped values, raw advantages": dict(clip_range_vf=0.01, normalize_advantage=False, learning_rate=0.01),
    "images": dict(
        observation_space=IMAGE, policy="CnnPolicy", policy_kwargs=dict(features_extractor_kwargs=dict(features_dim=8))
    ),
    "dict, separate extractors": dict(
        observation_space=spaces.Dict(v=VECTOR, d=spaces.Discrete(3), i=IMAGE),
        policy="MultiInputPolicy",
        policy_kwargs=dict(share_features_extractor=False, features_extractor_kwargs=dict(cnn_output_dim=4)),
    ),
    "AdamW": dict(policy_kwargs=dict(optimizer_class=torch.optim.AdamW, optimizer_kwargs=dict(eps=1e-5))),
    "Adagrad": dict(policy_kwargs=dict(optimizer_class=torch.optim.Adagrad, optimizer_kwargs=dict(eps=1e-5))),
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_training_equals_the_peers(case, backend):
    ours, peer = twins(PPO, backend=backend, **CASES[case])
    before = weights(ours)
    learn_alike(ours, peer)
    assert_alike(ours, peer, atol=2e-5 if "policy" in CASES[case] else 2e-6)
    assert np.abs(weights(ours) - before).max() > 5e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_last_minibatch_of_one_sample_is_learned_from(backend):
    with pytest.warns(UserWarning, match="truncated mini-batch of size 1"):
        ours, peer = twins(PPO, backend=backend, batch_size=5)
    learn_alike(ours, peer)
    assert_alike(ours, peer)
    assert {int(state["step"]) for state in ours.policy.optimizer.state.values()} == {3 * 2 * 4}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.NAdam])
@pytest.mark.parametrize("target_kl", [1e-7, 1e-3])
def test_target_kl_stops_at_the_peers_minibatch(backend, optimizer, target_kl):
    options = dict(target_kl=target_kl, n_epochs=8, learning_rate=0.01, policy_kwargs=dict(optimizer_class=optimizer))
    ours, peer = twins(PPO, backend=backend, **options)
    learn_alike(ours, peer)
    assert_alike(ours, peer, atol=1e-5)
    assert 3 <= logged(ours)["train/n_updates"] < 24


@pytest.mark.parametrize("backend", BACKENDS)
def test_step_hooks_and_a_scheduler_see_every_step(backend):
    models, rates = twins(PPO, backend=backend, learning_rate=0.01), ([], [])
    for model, seen in zip(models, rates):
        optimizer = model.policy.optimizer
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
        optimizer.register_step_pre_hook(lambda opt, *_, seen=seen: seen.append(opt.param_groups[0]["lr"]))
        optimizer.register_step_post_hook(lambda *_, scheduler=scheduler: scheduler.step())
        model._update_learning_rate = lambda optimizers: None
    learn_alike(*models)
    assert_alike(*models)
    assert rates[0] == rates[1] == pytest.approx([0.01 * 0.8**step for step in range(12)])
    assert "Adam" in models[0].backend_report().pieces["optimizer"].detail


def test_the_peers_parameters_carry_on_here():
    ours, peer = twins(PPO, backend="replay")
    peer.learn(16)
    ours.learn(32)
    ours.set_parameters(peer.get_parameters())
    ours._n_updates = peer._n_updates
    for model in (ours, peer):
        model.env.seed(5)
        model.env.set_attr("episodes", 0)
    learn_alike(ours, peer)
    assert_alike(ours, peer)
