"""The RL Zoo's own files, read here and by the Zoo itself."""

import copy
import functools
import warnings
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import yaml

from canter.experiment import tuned
from canter.experiment.algorithms import algorithm_class, algorithm_name
from canter.experiment.config.entries import from_zoo, with_action_noise
from canter.experiment.config.files import read_config
from canter.experiment.config.names import Scope, built
from canter.experiment.config.parts import parts_of
from canter.experiment.environments import resolve_env, without_version
from canter.experiment.errors import RunError
from canter.experiment.options import NoiseOption, model_arguments, normalize_arguments
from canter.experiment.training import make_model, resolve_settings
from canter.experiment.values import as_count
from tests import oracles

FOLDER = oracles.zoo_hyperparams()
FILES = {file.stem: yaml.safe_load(file.read_text()) for file in sorted(FOLDER.glob("*.yml"))}
OF_OTHERS = ("minigrid.", "ae.")
NOT_ARGUMENTS = ("n_timesteps", "n_envs", "normalize", "frame_stack", "env_wrapper")


@functools.cache
def document(stem):
    return read_config(FOLDER / f"{stem}.yml").document


def comparable(value):
    if isinstance(value, dict):
        return {key: comparable(item) for key, item in value.items()}
    if isinstance(value, NoiseOption):
        value = value.build((1,))
    if isinstance(value, list | tuple):
        return list(map(comparable, value))
    if hasattr(value, "_sigma"):
        return type(value).__name__, value._mu.tolist(), value._sigma.tolist()
    if isinstance(value, type):
        return value.__name__
    if callable(value):
        points = [round(value(progress), 15) for progress in (1.0, 0.5, 0.0)]
        return points if len(set(points)) > 1 else value(1.0)
    return value


def as_the_zoo_builds(entry):
    """(the model's arguments, steps, environments, VecNormalize's arguments)."""
    manager = object.__new__(oracles.zoo("exp_manager").ExperimentManager)
    vars(manager).update(verbose=0, n_timesteps=0, n_evaluations=1, normalize=False, normalize_kwargs={})
    entry = {key: copy.deepcopy(value) for key, value in entry.items() if key != "env_wrapper"}
    arguments = manager._preprocess_hyperparams(entry)[0]
    manager._preprocess_action_noise(arguments, {}, SimpleNamespace(action_space=gym.spaces.Box(-1, 1, (1,))))
    normalize = {"norm_obs": True, "norm_reward": True, "gamma": 0.99} | manager.normalize_kwargs
    return comparable(arguments), manager.n_timesteps, manager.n_envs, normalize if manager.normalize else None


def as_canter_builds(options, algorithm, keys):
    options = with_action_noise(options, True)
    cls = algorithm_class(algorithm)
    arguments = built(model_arguments(cls, {key: one for key, one in options.items() if key not in NOT_ARGUMENTS}))
    normalize = normalize_arguments(options.get("normalize"), arguments.get("gamma"))
    normalize = normalize and {key: normalize[key] for key in ("norm_obs", "norm_reward", "gamma")}
    assert options.keys() - {*NOT_ARGUMENTS} <= {*keys}
    chosen = comparable({key: arguments[key] for key in keys})
    return chosen, as_count("steps", options["n_timesteps"]), options.get("n_envs", 1), normalize


def wrappers_in(entry):
    listed = entry.get("env_wrapper", [])
    items = [{item: {}} if isinstance(item, str) else item for item in ([listed] if type(listed) is str else listed)]
    return [pair for item in items for pair in item.items()]


def wrappers_here(entry):
    parts = parts_of("env_wrapper", entry.get("env_wrapper"), Scope())
    return [(part.maker.__name__, comparable(built(part.arguments))) for part in parts]


def test_there_are_283_entries():
    assert sum(map(len, FILES.values())) == 283


@pytest.mark.filterwarnings("ignore:online_sampling")
@pytest.mark.parametrize("stem", FILES)
def test_every_entry_gives_what_the_zoo_builds(stem):
    assert list(document(stem).data) == list(FILES[stem])
    for name, theirs in FILES[stem].items():
        algorithm = algorithm_name(theirs.get("model_class", stem))
        ours, expected = from_zoo(document(stem).data[name], algorithm), as_the_zoo_builds(theirs)
        if stem == "her":  # which the Zoo itself no longer trains from
            for key in ("model_class", "online_sampling", "max_episode_length"):
                expected[0].pop(key, None)
            goals = {key: expected[0].pop(key) for key in ("n_sampled_goal", "goal_selection_strategy")}
            expected[0].update(policy="MultiInputPolicy", replay_buffer_class="HerReplayBuffer")
            expected[0].update(replay_buffer_kwargs=goals)
        if (stem, name) == ("ppo_lstm", "default"):  # whose policy RecurrentPPO does not have
            expected[0]["policy"] = "MlpLstmPolicy"
        assert as_canter_builds(ours, algorithm, expected[0]) == expected, name
        assert ours.get("frame_stack") == theirs.get("frame_stack")
        if any(wrapper.startswith(OF_OTHERS) for wrapper, _ in wrappers_in(theirs)):
            with pytest.raises(RunError, match=r"Add --import (minigrid|ae)\."):
                wrappers_here(ours)
        else:
            assert wrappers_here(ours) == [(full.rpartition(".")[2], given) for full, given in wrappers_in(theirs)]


def shipped():
    for family in tuned.FAMILIES:
        for name, entries in tuned.family(family).items():
            yield from ((family, name, algorithm, entry) for algorithm, entry in entries.items())


def test_the_tuned_settings_are_the_zoos():
    for _, name, algorithm, entry in shipped():
        theirs = FILES[{"recurrentppo": "ppo_lstm"}.get(algorithm, algorithm)][name]
        ours = {"policy": theirs["policy"], **entry, "n_timesteps": entry["steps"]}
        del ours["steps"]
        expected = as_the_zoo_builds(theirs)
        assert as_canter_builds(ours, algorithm, expected[0]) == expected, (algorithm, name)
        implied = {"env_wrapper": "AtariWrapper", "frame_stack": 4} if name == "atari" else {}
        assert wrappers_here(implied | ours) == wrappers_here(theirs)
        assert (implied | ours).get("frame_stack") == theirs.get("frame_stack")


def test_every_entry_of_the_zoos_for_those_families_is_shipped():
    tasks = {spec.name for spec in gym.registry.values() if "gymnasium.envs." in str(spec.entry_point)}

    def is_wanted(name, entry):
        is_known = name == "atari" or name.startswith("Fetch") or without_version(name).removesuffix("NoVel") in tasks
        return is_known and "Autoencoder" not in str(entry)

    files = {algorithm_name(stem): entries for stem, entries in FILES.items() if stem != "her"}
    wanted = {(one, name) for one, entries in files.items() for name in entries if is_wanted(name, entries[name])}
    assert {(algorithm, name) for _, name, algorithm, _ in shipped()} == wanted


def test_the_config_that_the_zoo_saves_with_a_run_gives_that_run_again(resolve):
    entry = FILES["td3"]["Pendulum-v1"] | {"train_freq": (1, "episode")}
    saved = yaml.dump(OrderedDict(sorted(entry.items())))
    assert "python/object/apply:collections.OrderedDict" in saved
    expected = resolve_settings("td3", "Pendulum-v1", None, {"train_freq": [1, "episode"]})
    again = resolve(saved, "td3", "Pendulum-v1", "config.yml")
    assert (again.options, again.steps, again.source) == (expected.options, 20_000, "config.yml")


def the_zoos_envs(env_id, file, n_envs):
    manager = object.__new__(cls := oracles.zoo("exp_manager").ExperimentManager)
    vars(manager).update(
        vars(SimpleNamespace(verbose=0, n_timesteps=0, n_evaluations=1, normalize=False, normalize_kwargs={}, seed=0)),
        env_name=type("Name", (str,), {"gym_id": env_id})(env_id),
        **dict(monitor_kwargs={}, env_kwargs={}, vec_env_kwargs={}, vec_env_class=None, frame_stack=None),
        trained_agent="",
    )
    entries = yaml.safe_load(Path(file).read_text())
    entry = entries.get(env_id) or entries["atari"]
    _, manager.env_wrapper, _, manager.vec_env_wrapper = cls._preprocess_hyperparams(manager, entry)
    return manager.create_envs(n_envs, no_log=True)


EVERYTHING = """
Pendulum-v1:
  n_timesteps: 100
  policy: MlpPolicy
  gamma: 0.9
  n_steps: 32
  n_envs: 2
  env_kwargs: {g: 4.0, max_episode_steps: 14}
  monitor_kwargs: "dict(allow_early_resets=True)"
  normalize: "dict(clip_obs=2.0)"
  frame_stack: 3
  vec_env_wrapper: stable_baselines3.common.vec_env.VecCheckNan
  env_wrapper:
    - gymnasium.wrappers.ClipReward: {min_reward: -3}
    - sb3_contrib.common.wrappers.TimeFeatureWrapper
"""


@pytest.mark.parametrize(("env_id", "steps"), [("Pendulum-v1", 40), ("PongNoFrameskip-v4", 4)])
def test_the_environments_step_as_the_zoos_do(resolve, env_id, steps):
    text = EVERYTHING if env_id == "Pendulum-v1" else (FOLDER / "ppo.yml").read_text()
    small = {"n_envs": 2, "n_steps": 128, "policy_kwargs": {"ortho_init": False}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        ours = make_model(resolve(text, env=resolve_env(env_id), options=small)).env
    theirs = the_zoos_envs(env_id, "c.yml", 2)
    np.testing.assert_allclose(ours.reset(), theirs.reset(), atol=1e-5)
    for _ in range(steps):
        actions = np.array([ours.action_space.sample() for _ in range(2)])
        (*got, infos), (*expected, their_infos) = ours.step(actions), theirs.step(actions)
        for one, other in zip(got, expected):
            np.testing.assert_allclose(one, other, atol=1e-5)
        returns = [[info.get("episode", {}).get("r") for info in side] for side in (infos, their_infos)]
        assert returns[0] == returns[1]
