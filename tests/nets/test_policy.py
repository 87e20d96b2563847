"""Building, customising, copying and saving a policy."""

import copy
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from torch.testing import assert_close

from canter.common.distributions import Distribution
from canter.common.policies import ActorCriticCnnPolicy, ActorCriticPolicy, MultiInputActorCriticPolicy
from canter.common.torch_layers import BaseFeaturesExtractor, get_actor_critic_arch
from canter.store.errors import UntrustedError

VECTOR = spaces.Box(-1, 1, (2,))


def policy_for(cls=ActorCriticPolicy, observation_space=VECTOR, action_space=VECTOR, **options):
    torch.manual_seed(0)
    return cls(observation_space, action_space, lambda _: 1e-3, **options)


class Pretrained(BaseFeaturesExtractor):
    def __init__(self, space, width=3):
        super().__init__(space, width)
        self.frozen, self.head = nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, width)
        for parameter in self.parameters():
            nn.init.constant_(parameter, 0.5)

    def forward(self, obs):
        return self.head(self.frozen(obs))


def test_initialisation_leaves_frozen_layers_alone():
    extractor = policy_for(features_extractor_class=Pretrained).features_extractor
    assert all((parameter == 0.5).all() for parameter in extractor.frozen.parameters())
    assert_close(extractor.head.weight.T @ extractor.head.weight, 2 * torch.eye(2))


def test_training_mode_is_what_train_would_set():
    class AlwaysEval(nn.Sequential):
        def train(self, mode=True):
            return super().train(False)

    ours, reference = policy_for(), policy_for()
    ours.set_training_mode(True)
    for policy in ours, reference:
        policy.action_net = nn.Sequential(policy.action_net, AlwaysEval(nn.Dropout()), nn.Dropout())
        policy.value_net.train = lambda mode: None
        policy.register_module("absent", None)
    for mode in False, True, False:
        ours.set_training_mode(mode)
        reference.train(mode)
        assert [m.training for m in ours.modules()] == [m.training for m in reference.modules()]


def test_a_distribution_of_the_users_own_acts_and_learns():
    class Beta(Distribution):
        def proba_distribution_net(self, latent_dim):
            return nn.Linear(latent_dim, 4)

        def proba_distribution(self, outputs):
            self.distribution = torch.distributions.Beta(*(1 + outputs.exp()).chunk(2, dim=1))
            return self

        def log_prob(self, actions):
            return self.distribution.log_prob(actions).sum(dim=1)

        def entropy(self):
            return None

        def sample(self):
            return self.distribution.sample()

        def mode(self):
            return self.distribution.mean

    class BetaPolicy(ActorCriticPolicy):
        def _build(self, lr_schedule):
            self.action_dist = Beta()
            super()._build(lr_schedule)

    policy = policy_for(BetaPolicy)
    assert policy.predict(np.zeros(2), deterministic=True)[0].tolist() == [0.5, 0.5]
    log_prob = policy.evaluate_actions(torch.zeros(1, 2), torch.full((1, 2), 0.5))[1]
    assert log_prob.exp().item() == pytest.approx(1.5**2)  # Beta(2, 2) has density 6 x (1 - x)
    log_prob.backward()
    assert policy.action_net.bias.grad.all()


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda policy: pickle.loads(pickle.dumps(policy))])
@pytest.mark.parametrize("options", [dict(use_sde=True), dict(action_space=spaces.Tuple([VECTOR, spaces.Discrete(2)]))])
def test_a_trained_policy_copies_to_an_independent_one(duplicate, options):
    policy, obs = policy_for(**options), torch.rand(3, 2)

    def train(network):
        network.optimizer.zero_grad()
        network(obs, deterministic=True)[1].sum().backward()
        network.optimizer.step()
        return network.predict_values(obs)

    policy.predict(obs.numpy())
    before = train(policy)
    twin = duplicate(policy)
    after = train(policy)
    assert_close(twin.predict_values(obs), before)
    assert_close(train(twin), after)


def test_parameters_go_to_a_vector_and_back_in_place():
    policy = policy_for(net_arch=[])
    address, vector = policy.log_std.data_ptr(), np.arange(11, dtype=np.float32)
    policy.load_from_vector(vector)
    assert policy.action_net.weight.tolist() == [[2, 3], [4, 5]] and policy.log_std.data_ptr() == address
    np.testing.assert_array_equal(policy.parameters_to_vector(), vector)
    with pytest.raises(ValueError, match="11 numbers"):
        policy.load_from_vector(vector[1:])


def test_a_saved_policy_keeps_every_option(tmp_path):
    policy = policy_for(
        net_arch=dict(pi=[5], vf=[4]),
        activation_fn=nn.ELU,
        ortho_init=False,
        use_sde=True,
        log_std_init=-1.0,
        full_std=False,
        use_expln=True,
        squash_output=True,
        features_extractor_class=Pretrained,
        features_extractor_kwargs=dict(width=6),
        share_features_extractor=False,
        normalize_images=False,
        optimizer_class=torch.optim.SGD,
        optimizer_kwargs=dict(momentum=0.5),
    )
    policy.load_from_vector(np.random.default_rng(0).normal(0, 0.3, policy.parameters_to_vector().shape))
    policy.save(tmp_path / "policy.pkl")
    loaded = ActorCriticPolicy.load(tmp_path / "policy.pkl", "cpu")
    for name, value in vars(policy).items():
        if isinstance(value, bool | float | dict | type) and name not in vars(nn.Module()):
            assert vars(loaded)[name] == value, name
    assert loaded.optimizer.defaults == policy.optimizer.defaults
    obs = torch.rand(3, 2)
    assert_close(loaded(obs, deterministic=True), policy(obs, deterministic=True))


def test_a_pickled_argument_needs_trust_or_a_replacement():
    file = io.BytesIO()
    policy_for(activation_fn=lambda: nn.LeakyReLU(0.3)).save(file)
    with pytest.raises(UntrustedError, match="activation_fn"):
        ActorCriticPolicy.load(file)
    assert ActorCriticPolicy.load(file, trust=True).mlp_extractor.policy_net[1].negative_slope == 0.3
    replaced = ActorCriticPolicy.load(file, custom_objects={"activation_fn": nn.ELU})
    assert isinstance(replaced.mlp_extractor.policy_net[1], nn.ELU)


def test_a_policy_file_from_the_first_release_loads():
    """The file holds a linear policy whose parameters count up from zero in eighths."""
    policy = ActorCriticPolicy.load(Path(__file__).with_name("policy_format_1.zip"), "cpu")
    assert policy.action_space == spaces.Discrete(2, start=3)
    assert policy.predict_values(torch.ones(1, 2)).item() == (6 + 7 + 8) / 8
    assert policy.predict(np.ones(2), deterministic=True)[0] == 4


def test_the_callers_option_dicts_are_not_changed():
    options = dict(features_dim=4)
    policy_for(
        ActorCriticCnnPolicy, spaces.Box(0, 1, (1, 36, 36)), normalize_images=False, features_extractor_kwargs=options
    )
    assert options == dict(features_dim=4)


def test_a_net_arch_in_a_list_is_unwrapped_with_a_warning():
    with pytest.warns(UserWarning, match="without a list"):
        assert policy_for(net_arch=[dict(pi=[3])]).action_net.in_features == 3


def test_off_policy_widths_come_from_a_list_or_a_complete_dict():
    assert get_actor_critic_arch([3]) == ([3], [3])
    assert get_actor_critic_arch(dict(pi=[3], qf=[4])) == ([3], [4])
    with pytest.raises(AssertionError, match="'qf'"):
        get_actor_critic_arch(dict(pi=[3]))


@pytest.mark.parametrize(
    "options, error, message",
    [
        (dict(squash_output=True), AssertionError, "use_sde=True"),
        (dict(use_sde=True, action_space=spaces.Discrete(2)), ValueError, "continuous"),
        (dict(action_space=spaces.Text(3)), NotImplementedError, "Text"),
        (dict(action_space=spaces.Tuple([spaces.Discrete(2, start=10**9)])), ValueError, "float32"),
        (dict(net_arch=[8, dict(pi=[4])]), TypeError, "features extractor"),
        (dict(optimizer_kwargs=dict(lr=1)), TypeError, "learning_rate"),
        (dict(cls=ActorCriticCnnPolicy), AssertionError, "only with images"),
        (
            dict(cls=ActorCriticCnnPolicy, observation_space=spaces.Box(0, 255, (1, 35, 36), np.uint8)),
            RuntimeError,
            "36x36",
        ),
        (dict(cls=MultiInputActorCriticPolicy), ValueError, "Use MlpPolicy"),
    ],
)
def test_options_that_cannot_work_are_explained(options, error, message):
    with pytest.raises(error, match=message):
        policy_for(**options)
