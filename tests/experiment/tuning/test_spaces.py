import dataclasses
import warnings

import gymnasium as gym
import numpy as np
import optuna
import pytest
from torch import nn

from canter.envs.toy.bit_flipping import BitFlippingEnv
from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.config import entry_of, write_config
from canter.experiment.errors import RunError
from canter.experiment.settings import differences
from canter.experiment.training import resolve_settings
from canter.experiment.tuning.space import fixed_options, make_space

DISCRETE = [name for name in ALGORITHMS if name not in ("ddpg", "td3", "tqc", "crossq")]
CONTINUOUS = [name for name in ALGORITHMS if name not in ("maskableppo", "dqn", "qrdqn", "rainbow")]


class Pictures(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (36, 36, 1), np.uint8), gym.spaces.Discrete(2)


@pytest.fixture(autouse=True)
def own_envs(monkeypatch):
    for name, kind in {"Pictures-v0": Pictures, "Bits-v0": BitFlippingEnv}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, kind))


def space_of(algorithm, env, fixed=None, given=None, steps=20_000, tuned=False, extend=False):
    fixed = fixed_options(fixed or {}, None, None)
    base = resolve_settings(algorithm, env, steps, fixed, tuned=tuned)
    return make_space(base, fixed, given, extend, False)


def draws(space, count):
    study = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
    return [space.draw(study.ask()) for _ in range(count)]


def built(space, count):
    """Settings come back only once their model has been built. A constructor warns of what does not fit."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return [space.settings_with(options) for options in draws(space, count)]


@pytest.mark.parametrize(
    ("algorithm", "env"),
    [*((name, "CartPole-v1") for name in DISCRETE), *((name, "Pendulum-v1") for name in CONTINUOUS)],
)
def test_each_space_gives_models_and_configs_that_make_them_again(algorithm, env, tmp_path):
    space = space_of(algorithm, env, tuned=env == "Pendulum-v1")
    assert len(space.ranges) >= 4
    if env == "CartPole-v1":
        assert not {"use_sde", "sde_sample_freq", "action_noise", "policy_kwargs.log_std_init"} & space.ranges.keys()
    settings = built(space, 2)[-1]
    assert differences(space.base, settings)
    write_config(tmp_path / "best.yml", env, entry_of(settings), "")
    again = resolve_settings(algorithm, env, None, {"seed": settings.seed}, config=tmp_path / "best.yml")
    assert differences(settings, again) == []


@pytest.mark.parametrize(
    "fixed", [{}, {"n_envs": 3}, {"n_envs": 6, "batch_size": 100}, {"n_envs": 3, "n_steps": 50, "batch_size": 50}]
)
@pytest.mark.parametrize("steps", [300, 100_000])
def test_batches_fit_rollouts_and_rollouts_fit_the_budget(fixed, steps):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of the base settings
        space = space_of("ppo", "CartPole-v1", fixed, steps=steps)
    for options in draws(space, 20):
        assert not options.keys() & fixed.keys()
        options = {"n_envs": 1} | options | fixed
        rollout = options["n_steps"] * options["n_envs"]
        assert rollout % options["batch_size"] == 0 and options["batch_size"] > 1
        assert rollout <= steps / 10 or "batch_size" in fixed


def test_warm_ups_updates_and_directions_fit_the_budget():
    for options in draws(space_of("rainbow", "CartPole-v1", {"n_envs": 2}, steps=3000), 20):
        assert options["learning_starts"] <= 300 and 2 <= options["target_update_interval"] <= 300
        assert options["gradient_steps"] <= 2 * options["train_freq"]
    for options in draws(space_of("ars", "Pendulum-v1", steps=40_000), 20):
        assert options["n_top"] <= options["n_delta"] <= 40_000 / 10 / (2 * 200)


@pytest.mark.parametrize("algorithm", ["ppo", "dqn"])
def test_a_network_for_images_is_left_alone(algorithm):
    space = space_of(algorithm, "Pictures-v0", {"buffer_size": 100} if algorithm == "dqn" else {})
    assert not {"policy_kwargs.net_arch", "normalize"} & space.ranges.keys()
    assert built(space, 1)[0].options["policy"] == "CnnPolicy"


def test_hindsight_has_its_own_settings_searched():
    space = space_of("dqn", "Bits-v0", {"replay_buffer_class": "HerReplayBuffer", "buffer_size": 1000})
    for settings in built(space, 2):
        assert settings.options["replay_buffer_kwargs"].keys() == {"n_sampled_goal", "goal_selection_strategy"}
        assert settings.options["n_steps"] == 1


def test_what_is_set_is_held_in_any_spelling():
    fixed = {"Gamma": 0.5, "policy_kwargs": "dict(log_std_init=-1, net_arch=dict(pi=[8], vf=[8]))"}
    space = space_of("ppo", "Pendulum-v1", fixed | {"normalize.norm_reward": False}, tuned=True)
    assert "policy_kwargs.activation_fn" in space.ranges
    assert not {"gamma", "normalize", "policy_kwargs.net_arch", "policy_kwargs.log_std_init"} & space.ranges.keys()
    without_noise = space.settings_with({"use_sde": False})
    assert (without_noise.options["gamma"], without_noise.options["policy_kwargs"]["log_std_init"]) == (0.5, -1)
    assert "action_noise" not in space_of("td3", "Pendulum-v1", {"noise_type": "normal", "noise_std": 0.1}).ranges


def test_an_extractors_arguments_keep_their_letter_case():
    def sizes(trial):
        return {"Policy_Kwargs": {"features_extractor_kwargs": {"m": 1, "M": 2}}}

    drawn = dataclasses.replace(space_of("ppo", "Pendulum-v1"), function=sizes).draw(None)
    assert drawn == {"policy_kwargs.features_extractor_kwargs.m": 1, "policy_kwargs.features_extractor_kwargs.M": 2}


def test_normalisation_follows_the_gamma_that_is_drawn():
    assert space_of("ppo", "CartPole-v1", {"normalize": True}).settings_with({"gamma": 0.5}).normalize["gamma"] == 0.5


def test_ones_own_ranges_replace_the_built_in_ones_or_extend_them():
    own = {"batch_size": [100], "policy_kwargs": {"activation_fn": [nn.ELU]}, "gamma": "uniform(0, 1)"}
    space = space_of("ppo", "CartPole-v1", {"gamma": 0.9}, own)
    assert draws(space, 1) == [{"batch_size": 100, "policy_kwargs.activation_fn": "ELU"}]
    (options,) = draws(space_of("ppo", "CartPole-v1", given=own, extend=True), 1)
    assert options["batch_size"] == 100 and options["n_steps"] % 100 == 0 and "clip_range" in options


def test_a_function_is_a_space_too():
    def sample(trial):
        return {"gamma": 0.1, "policy_kwargs": {"net_arch": [np.int64(trial.suggest_int("width", 7, 7))]}}

    assert draws(space_of("ppo", "CartPole-v1", {"gamma": 0.9}, sample), 1) == [{"policy_kwargs.net_arch": [7]}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_space_file_reads_the_same_however_it_was_saved(encoding, tmp_path):
    lines = ["Learning-Rate: LOG(1e-5, 1e-2)", "policy_kwargs:", "  net_arch: [[8], [16, 16]]", "n_envs: [1, 2]"]
    (tmp_path / "space.yml").write_bytes("\r\n".join(lines).encode(encoding))
    assert space_of("ppo", "CartPole-v1", given=tmp_path / "space.yml").describe() == {
        "learning_rate": "log(1e-05, 0.01)",
        "policy_kwargs.net_arch": "[[8],[16,16]]",
        "n_envs": "[1,2]",
    }


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("learning_rat: log(1e-5, 1)", "Did you mean learning_rate"),
        ("gae_lambda: uniform(0.5, 2)", "from 0 to 1"),
        ("n_epochs: uniform(1, 10)", "whole number"),
        ("policy_kwargs.activation_fn: [ReLU, Tan]", "Did you mean Tanh"),
        ("n_envs: [0, 1]", "at least 1"),
        ("seed: [1, 2]", "same seeds"),
        ("Gamma: [0.5]", "twice"),
    ],
)
def test_a_fault_in_a_space_file_is_named_with_its_line(line, cause, tmp_path):
    (tmp_path / "space.yml").write_text(f"gamma: [0.9]\n{line}\n")
    with pytest.raises(RunError, match=rf"space.yml, line 2: .*{cause}"):
        space_of("ppo", "CartPole-v1", given=tmp_path / "space.yml")
