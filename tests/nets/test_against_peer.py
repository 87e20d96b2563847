"""The same seed gives Stable-Baselines3's weights, and the same weights give its outputs and gradients."""

import inspect

import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3.common import distributions as peer_distributions
from stable_baselines3.common import policies as peer_policies
from stable_baselines3.common import preprocessing as peer_preprocessing
from stable_baselines3.common import torch_layers as peer_layers
from torch import nn
from torch.testing import assert_close

from canter.common import distributions, policies, preprocessing, torch_layers
from canter.envs.structure import stack

VECTOR, ACTION = spaces.Box(-1, 1, (4,)), spaces.Box(-0.5, 2, (3,))
IMAGE = spaces.Box(0, 255, (1, 36, 44), np.uint8)
MIXED = spaces.Dict(image=IMAGE, vector=VECTOR, card=spaces.Discrete(3), dice=spaces.MultiDiscrete([2, 2, 3]))
MLP, CNN, MULTI = "ActorCriticPolicy", "ActorCriticCnnPolicy", "MultiInputActorCriticPolicy"
SMALL_CNN = dict(features_extractor_kwargs=dict(features_dim=8))
CASES = {
    "discrete": (MLP, VECTOR, spaces.Discrete(3), {}),
    "box": (MLP, spaces.Discrete(5), ACTION, dict(log_std_init=-0.5)),
    "box grid": (MLP, spaces.MultiBinary([2, 2]), spaces.Box(-1, 1, (2, 3)), dict(net_arch=[])),
    "multi-discrete": (MLP, spaces.MultiDiscrete([3, 2]), spaces.MultiDiscrete([2, 4]), dict(net_arch=dict(pi=[8]))),
    "multi-binary": (MLP, VECTOR, spaces.MultiBinary(3), dict(ortho_init=False, activation_fn=nn.ELU)),
    "gsde": (MLP, VECTOR, ACTION, dict(use_sde=True)),
    "gsde expln at zero": (MLP, VECTOR, ACTION, dict(use_sde=True, use_expln=True, full_std=False)),
    "gsde expln above": (MLP, VECTOR, ACTION, dict(use_sde=True, use_expln=True, log_std_init=0.7)),
    "gsde squashed": (MLP, VECTOR, ACTION, dict(use_sde=True, squash_output=True, log_std_init=-2)),
    "cnn": (CNN, IMAGE, spaces.Discrete(3), SMALL_CNN),
    "cnn unshared": (CNN, IMAGE, ACTION, dict(share_features_extractor=False, **SMALL_CNN)),
    "cnn scaled": (CNN, spaces.Box(0, 1, (1, 36, 36)), ACTION, dict(normalize_images=False)),
    "dict": (MULTI, MIXED, spaces.Discrete(2), {}),
}


def build(module, name, observation_space, action_space, options):
    torch.manual_seed(0)
    return getattr(module, name)(observation_space, action_space, lambda _: 1e-3, **options)


@pytest.fixture(params=CASES)
def pair(request):
    ours, theirs = (build(module, *CASES[request.param]) for module in (policies, peer_policies))
    space = ours.observation_space
    space.seed(0)
    return ours, theirs, stack(space, [space.sample() for _ in range(5)])


def test_a_seed_gives_the_peers_weights_in_the_peers_order(pair):
    ours, theirs, _ = pair
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert [name for name, _ in ours.named_parameters()] == [name for name, _ in theirs.named_parameters()]
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)
    assert ours.optimizer.defaults == theirs.optimizer.defaults
    assert set(vars(theirs)) <= set(vars(ours))


def test_outputs_and_gradients_are_the_peers(pair):
    ours, theirs, batch = pair
    obs, _ = theirs.obs_to_tensor(batch)
    assert_close(ours.obs_to_tensor(batch)[0], obs)
    assert_close(ours(obs, deterministic=True), theirs(obs, deterministic=True))
    assert_close(ours.predict_values(obs), theirs.predict_values(obs))
    expected = theirs.predict(batch, deterministic=True)[0]
    np.testing.assert_allclose(ours.predict(batch, deterministic=True)[0], expected, atol=1e-6)

    actions = theirs.get_distribution(obs).sample().detach()
    results = [policy.evaluate_actions(obs, actions) for policy in (ours, theirs)]
    assert_close(*results)
    for result in results:
        sum(part.sum() for part in result if part is not None).backward()
    assert_close(*([p.grad for p in policy.parameters()] for policy in (ours, theirs)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("case", ["box", "gsde", "gsde squashed"])
@pytest.mark.parametrize("rows", [1, 3, 4])
def test_the_same_noise_gives_the_peers_continuous_samples(case, rows):
    samples = []
    for module in (policies, peer_policies):
        policy = build(module, *CASES[case])
        if policy.use_sde:
            policy.reset_noise(3)
        samples.append(policy(torch.arange(rows) if case == "box" else torch.rand(rows, 4)))
    assert_close(*samples)


def test_squashed_gaussian_is_the_peers():
    results = []
    for module in (distributions, peer_distributions):
        torch.manual_seed(0)
        family = module.SquashedDiagGaussianDistribution(3)
        actions, log_prob = family.log_prob_from_params(torch.randn(6, 3), torch.randn(6, 3) - 1)
        edges = torch.tensor([[-1.0, 0.0, 1.0]]).repeat(6, 1)
        results.append((actions, log_prob, family.log_prob(edges), family.mode(), family.entropy()))
    assert_close(*results)


@pytest.mark.parametrize("case", ["discrete", "box grid", "multi-discrete", "multi-binary", "gsde"])
def test_kl_divergence_is_the_peers(case):
    results = []
    for module, maths in (policies, distributions), (peer_policies, peer_distributions):
        first, second = build(module, *CASES[case]), build(module, *CASES[case])
        second.action_net.bias.data.normal_()
        obs = torch.ones(2, *first.observation_space.shape)
        results.append(maths.kl_divergence(first.get_distribution(obs), second.get_distribution(obs)))
    assert results[1].min() > 0
    assert_close(*results)


@pytest.mark.parametrize("net_arch", [[], [5], [5, 7]])
@pytest.mark.parametrize("output_dim", [-1, 2])
def test_create_mlp_lays_out_the_peers_layers(net_arch, output_dim):
    arguments = (3, output_dim, net_arch, nn.ELU, True, False, [nn.BatchNorm1d], [nn.LayerNorm])
    for count in (3, len(arguments)):
        assert repr(torch_layers.create_mlp(*arguments[:count])) == repr(peer_layers.create_mlp(*arguments[:count]))


def test_an_extractor_built_on_the_peers_classes_is_treated_as_the_peer_treats_it():
    options = dict(features_extractor_class=peer_layers.NatureCNN, normalize_images=False, **SMALL_CNN)
    case = (MLP, spaces.Box(0, 1, (1, 36, 36)), ACTION, options)
    ours, theirs = (build(module, *case) for module in (policies, peer_policies))
    obs = torch.rand(2, 1, 36, 36)
    assert_close(ours(obs, deterministic=True), theirs(obs, deterministic=True))


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return [(p.name, getattr(p.default, "__name__", p.default)) for p in parameters if p.kind != p.KEYWORD_ONLY]


@pytest.mark.parametrize(
    "ours, theirs",
    [
        (policies, peer_policies),
        (distributions, peer_distributions),
        (torch_layers, peer_layers),
        (preprocessing, peer_preprocessing),
    ],
)
def test_signatures_are_the_peers(ours, theirs):
    for name, original in vars(theirs).items():
        if not callable(original) or original.__module__ != theirs.__name__ or name == "ContinuousCritic":
            continue
        assert signature(getattr(ours, name)) == signature(original), name
        for method in vars(original) if inspect.isclass(original) else ():
            if inspect.isroutine(getattr(original, method, None)) and not method.startswith("__"):
                assert signature(getattr(getattr(ours, name), method)) == signature(getattr(original, method)), method
