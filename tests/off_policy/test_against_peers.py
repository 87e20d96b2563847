"""For the same weights, batches and noise, an update is that of Stable-Baselines3 or sb3-contrib."""

import copy
import inspect
from unittest import mock

import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common import vec_env as sb3_vec_env
from stable_baselines3.common.logger import Logger
from torch import nn

from canter import DDPG, DQN, QRDQN, SAC, TD3, TQC, CrossQ, replay
from canter.common import vec_env
from canter.common.torch_layers import BaseFeaturesExtractor
from canter.common.utils import quantile_huber_loss
from tests.off_policy.small import ALGORITHMS, action_space_for, small
from tests.training.twins import BACKENDS, VECTOR, assert_same_optimizer_state, drifts, logged, reloaded


def peer_of(algorithm):
    return getattr(sb3, algorithm.__name__, None) or getattr(sb3_contrib, algorithm.__name__)


class Normalising(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.net = nn.Sequential(nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.Tanh())

    def forward(self, obs):
        return self.net(obs)


def train_alike(ours, peer, steps):
    """The peer is given the batches and the noise that our generator is about to give us."""
    noise, buffer = copy.deepcopy(ours._runtime.noise), ours.replay_buffer

    def sample(batch_size, env=None):
        return buffer.sampler().sample(torch.from_numpy(buffer.sampler_state()), batch_size)

    def normal(shape, dtype=None, device=None):
        return replay.draw("normal", tuple(shape), like=torch.zeros(()))

    with mock.patch("torch.distributions.normal._standard_normal", normal):  # for any policy of the peer's classes
        with (
            replay.supplying(noise),
            mock.patch.object(peer.replay_buffer, "sample", sample),
            mock.patch.object(torch.Tensor, "normal_", lambda tensor, mean, std: mean + std * normal(tensor.shape)),
        ):
            peer.train(gradient_steps=steps, batch_size=8)
        ours.train(gradient_steps=steps, batch_size=8)


OWN = {"features_extractor_class": Normalising}
CASES = [
    *[(algorithm, {}) for algorithm in ALGORITHMS],
    (DQN, dict(n_steps=3, max_grad_norm=0.05, policy_kwargs=OWN)),
    (QRDQN, dict(max_grad_norm=0.05, gamma=0.5)),
    (TD3, dict(policy_delay=3, tau=0.3, policy_kwargs=OWN | dict(n_critics=3, share_features_extractor=True))),
    (SAC, dict(ent_coef=0.3, target_update_interval=2, tau=0.3, policy_kwargs=OWN | dict(n_critics=1))),
    (SAC, dict(ent_coef="auto_0.2", n_steps=2, policy_kwargs=OWN | dict(share_features_extractor=True))),
    (SAC, dict(use_sde=True, target_entropy=0.5, policy_kwargs=dict(log_std_init=-1))),
    (TQC, dict(top_quantiles_to_drop_per_net=1, policy_kwargs=dict(n_critics=3))),
    (CrossQ, dict(policy_delay=2, policy_kwargs=dict(renorm_warmup_steps=1, batch_norm_momentum=0.3))),
]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("algorithm", "options"), CASES, ids=lambda x: getattr(x, "__name__", None) or "-".join(x))
def test_updates_are_the_peers(algorithm, options, backend):
    # Adam's usual epsilon would turn the rounding error of a gradient that should be zero into a whole step.
    options = dict(options, learning_rate=3e-3, learning_starts=100)
    options["policy_kwargs"] = options.get("policy_kwargs", {}) | {
        "optimizer_class": torch.optim.Adam,
        "optimizer_kwargs": {"eps": 1e-3},
    }
    env = drifts(VECTOR, action_space_for(algorithm), n_envs=1, library=sb3_vec_env)
    ours, peer = small(algorithm, backend=backend, **options), small(peer_of(algorithm), env, **copy.deepcopy(options))
    assert list(ours.policy.state_dict()) == list(peer.policy.state_dict())
    torch.testing.assert_close(ours.policy.state_dict(), peer.policy.state_dict())  # a seed gives the same weights
    ours.learn(40)
    peer.set_logger(Logger(None, []))
    # Renormalising by the running statistics of so few batches magnifies rounding: one loss differs by 2.3e-5.
    slack = 1e-4 if "renorm_warmup_steps" in options["policy_kwargs"] else 1e-5

    for steps in (1, 6):
        train_alike(ours, peer, steps)
        torch.testing.assert_close(ours.policy.state_dict(), peer.policy.state_dict(), rtol=1e-4, atol=1e-5)
        assert logged(ours) == pytest.approx(logged(peer), rel=1e-4, abs=slack)
    assert list(ours.get_parameters()) == list(peer.get_parameters())
    for name in list(peer.get_parameters())[1:]:
        assert_same_optimizer_state(*[sb3.common.save_util.recursive_getattr(m, name) for m in (ours, peer)], atol=1e-5)


@pytest.mark.parametrize("algorithm", [DQN, QRDQN, TD3, SAC, TQC, CrossQ])
def test_a_policy_built_on_the_peers_classes_trains_as_it_does_there(algorithm):
    class Theirs(peer_of(algorithm).policy_aliases["MlpPolicy"]):
        pass

    def options():
        network = {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": {"eps": 1e-3}}
        return dict(policy=Theirs, learning_rate=3e-3, learning_starts=20, gradient_steps=0, policy_kwargs=network)

    env = drifts(VECTOR, action_space_for(algorithm), n_envs=1, library=sb3_vec_env)
    ours, peer = small(algorithm, backend="auto", **options()).learn(40), small(peer_of(algorithm), env, **options())
    peer.set_logger(Logger(None, []))
    train_alike(ours, peer, 4)
    torch.testing.assert_close(ours.policy.state_dict(), peer.policy.state_dict(), rtol=1e-4, atol=1e-5)
    loaded, obs = reloaded(ours, custom_objects={"policy_class": Theirs}), VECTOR.sample()
    np.testing.assert_allclose(*[m.predict(obs, deterministic=True)[0] for m in (loaded, peer)], atol=1e-4)


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_signatures_begin_with_the_peers(algorithm):
    def plain(function):
        parameters = [p for p in inspect.signature(function).parameters.values() if p.kind is not p.KEYWORD_ONLY]
        return [(p.name, getattr(p.default, "__name__", p.default)) for p in parameters]

    peer = peer_of(algorithm)
    for method in ("__init__", "learn", "train", "predict", "collect_rollouts", "load_replay_buffer"):
        assert plain(getattr(algorithm, method)) == plain(getattr(peer, method)), method
    assert list(algorithm.policy_aliases) == list(peer.policy_aliases)
    for name, policy in peer.policy_aliases.items():
        assert plain(algorithm.policy_aliases[name]) == plain(policy), name


@pytest.mark.parametrize("normalize", [False, True])
@pytest.mark.parametrize("algorithm", [DQN, DDPG])
def test_the_same_actions_store_the_same_transitions(algorithm, normalize):
    space = action_space_for(DQN) if algorithm is DQN else spaces.Box(-2, 6, (2,), np.float32)
    models = []
    for cls, library in [(algorithm, vec_env), (peer_of(algorithm), sb3_vec_env)]:
        env = drifts(VECTOR, space, library=library)
        models.append(small(cls, library.VecNormalize(env) if normalize else env, learning_starts=100).learn(60))
    ours, peer = models
    for name in ("observations", "next_observations", "actions", "rewards", "dones", "timeouts"):
        np.testing.assert_allclose(getattr(ours.replay_buffer, name), getattr(peer.replay_buffer, name), atol=1e-5)
    assert (ours._episode_num, getattr(ours, "exploration_rate", 0)) == (
        peer._episode_num,
        getattr(peer, "exploration_rate", 0),
    )


@pytest.mark.parametrize(("shape", "target_shape"), [((4, 5), (4, 7)), ((4, 2, 5), (4, 1, 7))])
@pytest.mark.parametrize("summed", [True, False])
def test_quantile_loss_and_its_gradient(shape, target_shape, summed):
    torch.manual_seed(0)
    quantiles, targets = (2 * torch.randn(shape)).requires_grad_(), 2 * torch.randn(target_shape)
    functions = quantile_huber_loss, sb3_contrib.common.utils.quantile_huber_loss
    losses = [function(quantiles, targets, sum_over_quantiles=summed) for function in functions]
    torch.testing.assert_close(*losses)
    torch.testing.assert_close(*[torch.autograd.grad(loss, quantiles) for loss in losses])
