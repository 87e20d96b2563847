import inspect
import math

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces

from canter import A2C, PPO
from canter.experiment.errors import RunError
from canter.experiment.options import as_data, model_arguments
from canter.experiment.training import resolve_settings
from canter.experiment.values import parse_assignments


def arguments(*assignments):
    return model_arguments(PPO, parse_assignments(assignments))


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("learning_rate=3e-4", 0.0003),
        (" gamma = .9 ", 0.9),
        ("gamma=1", 1.0),
        ("n_steps=1e5", 100_000),
        ("n_steps=100_000", 100_000),
        ("n_steps=064", 64),
        ("n_steps='64'", 64),
        ("sde_sample_freq=-1", -1),
        ("use_sde=TRUE", True),
        ("use_sde=no", False),
        ("target_kl=none", None),
        ("max_grad_norm=inf", math.inf),
        ("max_grad_norm=float('inf')", math.inf),
        ("device=cuda:0", "cuda:0"),
        ("tensorboard_log=logs/a-b#1", "logs/a-b#1"),
        ("tensorboard_log=2024", "2024"),
        ("policy=mlppolicy", "MlpPolicy"),
        ("policy_kwargs.net_arch=[32,32]", {"net_arch": [32, 32]}),
        ("policy_kwargs.net_arch=(32,)", {"net_arch": [32]}),
        ("policy_kwargs.net_arch=[]", {"net_arch": []}),
        ("policy_kwargs.net_arch.pi=[8]", {"net_arch": {"pi": [8]}}),
        ("policy_kwargs={net_arch: {'pi': [8], vf: [1e2]}}", {"net_arch": {"pi": [8], "vf": [100]}}),
        ("policy_kwargs=dict(log_std_init=-2, ortho_init=false)", {"log_std_init": -2.0, "ortho_init": False}),
        ("policy_kwargs.activation_fn=relu", {"activation_fn": torch.nn.ReLU}),
        ("policy_kwargs=dict(activation_fn=th.nn.ELU)", {"activation_fn": torch.nn.ELU}),
        ("policy_kwargs.optimizer_class=torch.optim.AdamW", {"optimizer_class": torch.optim.AdamW}),
        ("policy_kwargs.optimizer_kwargs.eps=1e-7", {"optimizer_kwargs": {"eps": 1e-7}}),
    ],
)
def test_values_are_read_as_people_type_them(typed, expected):
    built = arguments(typed)
    value = built[typed.partition("=")[0].partition(".")[0].strip()]
    assert (value, type(value)) == (expected, type(expected))
    assert model_arguments(PPO, as_data(built)) == built


@pytest.mark.parametrize("typed", ["lin_3e-4", "lin_0.0003"])
def test_a_linear_schedule_falls_to_zero_and_is_written_down_as_typed(typed):
    schedule = arguments(f"learning_rate={typed}")["learning_rate"]
    assert [schedule(progress) for progress in (1, 0.5, 0)] == pytest.approx([3e-4, 1.5e-4, 0])
    assert as_data(schedule) == "lin_0.0003"


def test_dotted_keys_and_whole_dicts_add_up_in_either_order():
    both = ["policy_kwargs.ortho_init=false", "policy_kwargs=dict(net_arch=[4])"]
    assert arguments(*both) == arguments(*both[::-1])
    assert arguments(*both)["policy_kwargs"] == {"ortho_init": False, "net_arch": [4]}


@pytest.mark.parametrize(
    ("typed", "advice"),
    [
        ("gamma", "key=value"),
        ("gamma=", "key=value"),
        ("gamma=1.5", "from 0 to 1"),
        ("gamma=0,99", "'0,99'"),
        ("gamma=nan", "from 0 to 1"),
        ("gamma=true", "from 0 to 1"),
        ("gamma=none", "from 0 to 1"),
        ("learning_rate=-1e-3", "at least 0"),
        ("learning_rate=lin_fast", "lin_NUMBER"),
        ("learning_rate=lin_1e-3_to_slow", "each end of learning_rate"),
        ("n_steps=2.5", "whole number"),
        ("n_steps=lin_5", "whole number"),
        ("use_sde=2", "true or false"),
        ("lr=1", "Did you mean learning_rate?"),
        ("net_arch=[1]", "Did you mean policy_kwargs.net_arch?"),
        ("policy=MlpPolcy", "Did you mean MlpPolicy?"),
        ("policy_kwargs=3", "must be a dict"),
        ("policy_kwargs.netarch=[1]", "Did you mean net_arch?"),
        ("policy_kwargs.net_arch=64", "in brackets"),
        ("policy_kwargs.net_arch=[64", "cannot read"),
        ("policy_kwargs.net_arch=[64,0]", "at least 1"),
        ("policy_kwargs.net_arch=dict(policy=[1])", "pi, vf"),
        ("policy_kwargs.activation_fn=Tahn", "Did you mean Tanh?"),
        ("policy_kwargs.activation_fn=mine.ReLU", "cannot be"),
    ],
)
def test_a_wrong_key_type_or_range_is_explained(typed, advice):
    with pytest.raises(RunError) as caught:
        arguments(typed)
    assert advice in str(caught.value)


def test_nothing_is_evaluated(tmp_path):
    with pytest.raises(RunError, match="net_arch"):
        arguments(f"policy_kwargs=dict(net_arch=[open({str(tmp_path / 'made')!r}, 'w')])")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("algorithm", [PPO, A2C])
def test_settings_hold_every_constructor_option_and_each_can_be_set(algorithm):
    options = resolve_settings(algorithm.__name__, "CartPole-v1", 10, {"backend": "eager"}, tuned=False).options
    defaults = {name: one.default for name, one in inspect.signature(algorithm).parameters.items()}
    expected = {name: value for name, value in defaults.items() if name not in ("env", "seed", "_init_setup_model")}
    assert options == expected | {"policy": "MlpPolicy", "backend": "eager"}
    assert model_arguments(algorithm, options) == options


def test_normalisation_takes_the_models_discount_and_its_own_arguments():
    options = parse_assignments(["gamma=0.9", "normalize.norm_reward=false"])
    normalize = resolve_settings("ppo", "CartPole-v1", 10, options, tuned=False).normalize
    assert (normalize["gamma"], normalize["norm_obs"], normalize["norm_reward"]) == (0.9, True, False)


@pytest.mark.parametrize(
    ("space", "policy"),
    [
        (spaces.Discrete(3), "MlpPolicy"),
        (spaces.Box(0, 255, (36, 36, 3), np.uint8), "CnnPolicy"),
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), "MlpPolicy"),
        (spaces.Dict(a=spaces.Discrete(2)), "MultiInputPolicy"),
        (spaces.Tuple([spaces.Discrete(2)]), "MultiInputPolicy"),
    ],
)
def test_the_policy_suits_the_observations(monkeypatch, space, policy):
    class Still(gym.Env):
        observation_space, action_space = space, spaces.Discrete(2)

    monkeypatch.setitem(gym.registry, "Still-v0", gym.envs.registration.EnvSpec("Still-v0", Still))
    assert resolve_settings("a2c", "Still-v0", 10, {}).options["policy"] == policy
