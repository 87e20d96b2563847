"""The mixin is tested on Stable-Baselines3's models, whose own methods are then the independent answer."""

import copy
import functools
import io
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from stable_baselines3.common.buffers import BaseBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from canter.store.archive import load_archive, save_archive
from canter.store.errors import ArchiveError, UntrustedError
from canter.store.system import get_system_info
from canter.training.persistence import Persistent

PROBE = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)


class Host:
    _schedule_names = ("learning_rate", "lr_schedule", "clip_range")
    _expected_classes = {"policy_class": BasePolicy, "rollout_buffer_class": BaseBuffer}
    backend = "auto"

    def _seed_own_generators(self, seed):
        self.own_seed = seed


class PPO(Host, Persistent, sb3.PPO):
    pass


class A2C(Host, Persistent, sb3.A2C):
    pass


class Curious(PPO):
    """Has a network and a tensor of its own, trained by an optimizer of their own."""

    def _setup_model(self):
        super()._setup_model()
        self.predictor, self.scale = nn.Linear(4, 1), torch.zeros(1, requires_grad=True)
        self.aux_optimizer = torch.optim.Adam([*self.predictor.parameters(), self.scale])

    def _get_torch_save_params(self):
        return [*super()._get_torch_save_params()[0], "predictor", "aux_optimizer"], ["scale"]


class Scrambler(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 4)
        self.net = nn.Linear(4, 4)
        self.unused = random.random(), np.random.random()

    def forward(self, obs):
        return self.net(obs)


def small(cls=PPO, env="CartPole-v1", **options):
    return cls("MlpPolicy", env, **dict(n_steps=16, batch_size=16, n_epochs=1, seed=3, device="cpu") | options)


def saved(model, **options):
    file = io.BytesIO()
    model.save(file, **options)
    return file


def assert_same_parameters(first, second):
    for name, state in first.get_parameters().items():
        other = second.get_parameters()[name]
        assert state.get("param_groups") == other.get("param_groups")
        torch.testing.assert_close(state.get("state", state), other.get("state", other), rtol=0, atol=0)


def descend(model):
    model.policy.optimizer.zero_grad()
    model.policy.evaluate_actions(torch.tensor(PROBE), torch.zeros(64))[0].square().mean().backward()
    model.policy.optimizer.step()


def test_a_trained_model_comes_back_whole_and_trains_on(tmp_path):
    extractor = dict(features_extractor_class=Scrambler, activation_fn=nn.ELU)
    model = small(gamma=0.875, policy_kwargs=extractor).learn(64)
    model.save(tmp_path / "ppo_lr_0.001")
    for name in ("ppo_lr_0.001", "ppo_lr_0.001.zip"):
        loaded = PPO.load(str(tmp_path / name), gym.make("CartPole-v1"), "cpu")
        assert_same_parameters(model, loaded)
        assert (loaded.gamma, loaded.seed, loaded.own_seed, loaded.policy_kwargs) == (0.875, 3, 3, extractor)
        assert loaded.ep_info_buffer == model.ep_info_buffer and loaded.ep_info_buffer.maxlen == 100
    assert loaded.learn(16, reset_num_timesteps=False).num_timesteps == 80


def test_get_parameters_has_the_peers_layout():
    model = small().learn(16)
    assert repr(model.get_parameters()) == repr(sb3.PPO.get_parameters(model))


def test_loading_leaves_the_global_generators_alone():
    def draws_after(action):
        random.seed(9), np.random.seed(9), torch.manual_seed(9)
        action()
        return random.random(), np.random.random(), torch.rand(1).item()

    file = saved(small(env="Pendulum-v1", use_sde=True))
    scrambled = saved(small(policy_kwargs=dict(features_extractor_class=Scrambler)))
    assert draws_after(lambda: (PPO.load(file), PPO.load(scrambled))) == draws_after(lambda: None)


def test_schedules_survive_and_an_overridden_rate_wins():
    model = small(learning_rate=1e-3, clip_range=lambda p: 0.1 if p < 0.5 else 0.3)
    model.lr_schedule = lambda p: 4e-3 * p
    file = saved(model)
    loaded = PPO.load(file)
    assert (loaded.lr_schedule(0.5), loaded.clip_range(0.49), loaded.clip_range(0.5)) == (2e-3, 0.1, 0.3)
    assert PPO.load(file, learning_rate=0.5).lr_schedule(0.5) == 0.5
    assert PPO.load(file, custom_objects={"learning_rate": 0.0, "stray": 1}).lr_schedule(0.5) == 0.0


def test_a_new_env_is_checked_and_resets_unless_asked_not_to():
    model = small().learn(16)
    file, pair = saved(model), make_vec_env("CartPole-v1", 2)
    assert PPO.load(file, model.get_env())._last_obs is None
    np.testing.assert_array_equal(PPO.load(file, model.get_env(), force_reset=False)._last_obs, model._last_obs)
    assert PPO.load(file, pair, force_reset=False).learn(1, reset_num_timesteps=False).num_timesteps == 16 + 32
    with pytest.raises(ValueError, match="spaces do not match"):
        PPO.load(file, gym.make("Pendulum-v1"))


def test_exclude_and_include_choose_the_attributes():
    model = small(gamma=0.5)
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"exclude=\['lock'\]"):
        saved(model)
    assert PPO.load(saved(model, exclude=["lock", "gamma"])).gamma == 0.99
    assert PPO.load(saved(model, exclude=["lock", "gamma"], include=["gamma"])).gamma == 0.5
    assert PPO.load(saved(model, exclude=["lock"], include=["env"]), trust=True).get_env().num_envs == 1


def test_keyword_arguments_change_options_and_typos_are_reported():
    file = saved(small(policy_kwargs=dict(net_arch=[8])))
    loaded = PPO.load(file, n_steps=32, backend="eager", stats_window_size=7, policy_kwargs=dict(net_arch=[8]))
    assert (loaded.rollout_buffer.buffer_size, loaded.backend, loaded._stats_window_size) == (32, "eager", 7)
    with pytest.warns(UserWarning, match="Did you mean learning_rate"):
        PPO.load(file, learning_rat=0.1)
    with pytest.raises(ValueError, match="net_arch"):
        PPO.load(file, policy_kwargs=dict(net_arch=[9]))


def test_code_in_the_options_needs_trust_or_a_replacement():
    leaky = functools.partial(nn.LeakyReLU, 0.3)
    model = small(policy_kwargs=dict(activation_fn=leaky))
    file = saved(model)
    with pytest.raises(UntrustedError, match=r"policy_kwargs.activation_fn.*custom_objects.*trust=True"):
        PPO.load(file)
    for options in (dict(trust=True), dict(custom_objects={"activation_fn": leaky})):
        assert PPO.load(file, **options).policy.mlp_extractor.policy_net[1].negative_slope == 0.3
    other = small(seed=4)
    other.set_parameters(file)  # the weights alone need no trust
    assert_same_parameters(model, other)


@pytest.mark.parametrize("extra", [{"env": "some_module:Env-v0"}, {"_setup_model": nn.Identity}])
def test_a_file_cannot_choose_an_environment_or_replace_a_method(extra):
    values, edited = load_archive(saved(small()), "model", trust=True), io.BytesIO()
    save_archive(edited, "model", values | extra)
    with pytest.raises(ArchiveError, match="needs trust=True"):
        PPO.load(edited)


def test_another_algorithm_is_refused_and_a_relative_is_not(tmp_path):
    A2C("MlpPolicy", "CartPole-v1").save(tmp_path / "other")
    with pytest.raises(ValueError, match=r"other.zip.*saved by A2C.*PPO is another"):
        PPO.load(tmp_path / "other")
    for writer, reader in [(PPO, Curious), (Curious, PPO)]:
        model = small(writer)
        with pytest.warns(UserWarning, match="predictor"):
            loaded = reader.load(saved(model))
        assert torch.equal(loaded.policy.action_net.weight, model.policy.action_net.weight)


def test_a_subclass_saves_its_own_networks_and_tensors():
    model = small(Curious)
    (model.predictor(torch.ones(4)) + model.scale).sum().backward()
    model.aux_optimizer.step()
    loaded = Curious.load(saved(model))
    assert_same_parameters(model, loaded)
    assert loaded.scale.item() == model.scale.item() != 0
    assert loaded.aux_optimizer.param_groups[0]["params"][-1] is loaded.scale


@pytest.mark.parametrize("cls", [torch.optim.Adam, torch.optim.AdamW, functools.partial(torch.optim.SGD, momentum=0.9)])
def test_a_replaced_optimizer_takes_the_same_next_step_after_loading(cls):
    model = small()
    policy = model.policy
    policy.mlp_extractor.value_net[0].requires_grad_(False)
    groups = [
        {"params": policy.value_net.parameters(), "lr": 0.1, "scale": 10.0},
        {"params": list(policy.mlp_extractor.value_net.parameters())[::-1]},
    ]
    policy.optimizer = cls(groups, lr=0.01)
    descend(model)
    loaded = PPO.load(saved(model))
    assert type(loaded.policy.optimizer) is type(policy.optimizer)
    assert [p.requires_grad for p in loaded.policy.parameters()] == [p.requires_grad for p in policy.parameters()]
    descend(model), descend(loaded)
    assert_same_parameters(model, loaded)


def test_parameters_from_outside_the_model_are_dropped_with_a_warning():
    model = small()
    model.policy.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})
    descend(model)
    with pytest.warns(UserWarning, match="add_param_group"):
        loaded = PPO.load(saved(model))
    descend(model), descend(loaded)
    assert torch.equal(loaded.policy.value_net.weight, model.policy.value_net.weight)


def test_an_optimizer_class_given_at_load_starts_afresh():
    file = saved(small().learn(16))
    with pytest.warns(UserWarning, match="is now SGD"):
        loaded = PPO.load(file, custom_objects={"policy_kwargs": {"optimizer_class": torch.optim.SGD}})
    assert type(loaded.policy.optimizer) is torch.optim.SGD and not loaded.policy.optimizer.state


def test_set_parameters_copies_and_shares_nothing():
    donor, model = small().learn(16), small(seed=4)
    before = copy.deepcopy(donor.get_parameters()["policy.optimizer"]["state"])
    model.set_parameters(donor.get_parameters())
    assert_same_parameters(donor, model)
    descend(model)
    torch.testing.assert_close(donor.get_parameters()["policy.optimizer"]["state"], before, rtol=0, atol=0)


def test_set_parameters_checks_names_before_changing_anything():
    model, bias = small(), {"policy": {"action_net.bias": torch.ones(2)}}
    with pytest.raises(ValueError, match="invalid object name"):
        model.set_parameters(bias | {"nothing": {}}, exact_match=False)
    with pytest.raises(ValueError, match="do not match"):
        model.set_parameters(bias)
    assert model.policy.action_net.bias.tolist() == [0, 0]
    with pytest.raises(RuntimeError, match="Missing key"):
        model.set_parameters(model.get_parameters() | {"policy": {}})
    model.set_parameters(bias, exact_match=False)
    assert model.policy.action_net.bias.tolist() == [1, 1]


def test_a_compiled_policy_is_saved_as_the_plain_one():
    model = small()
    weight = model.policy.action_net.weight
    model.policy = torch.compile(model.policy, backend="eager")
    assert torch.equal(PPO.load(saved(model)).policy.action_net.weight, weight)


def test_a_checkpoint_of_the_peers_gives_its_weights(tmp_path):
    theirs, ours = small(sb3.PPO), small()
    theirs.policy.action_net.weight.data.normal_()
    theirs.save(tmp_path / "old")
    ours.set_parameters(tmp_path / "old")
    assert torch.equal(ours.policy.action_net.weight, theirs.policy.action_net.weight)


def test_system_info_is_printed_for_both_machines(capsys):
    info, text = get_system_info(print_info=False)
    assert info["PyTorch"] == torch.__version__ and {"CPU", "llvmlite"} <= info.keys()
    PPO.load(saved(small()), print_system_info=True)
    assert capsys.readouterr().out.count(text) == 2
