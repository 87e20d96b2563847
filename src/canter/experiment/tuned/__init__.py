"""Tuned settings: a file for each family of environments, by id and then by algorithm, with keys as `--set` has them.

The figures are those of the RL Baselines3 Zoo 2.9.2, by Antonin Raffin and its contributors (MIT licence).
"""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym

from canter.experiment.config.entries import Entry
from canter.experiment.environments import bare_id, is_atari
from canter.experiment.yaml_files import read_yaml

FAMILIES = {
    "classic_control": "gymnasium.envs.classic_control",
    "box2d": "gymnasium.envs.box2d",
    "mujoco": "gymnasium.envs.mujoco",
    "fetch": "gymnasium_robotics.envs.fetch",
    "atari": "ale_py",
}
"""The package of each file's environments. A user's own that has the same name is another task."""
_SOURCE = "the RL Zoo's tuned settings"
_TWINS = {
    ("LunarLander", "continuous"): "LunarLanderContinuous",
    ("BipedalWalker", "hardcore"): "BipedalWalkerHardcore",
}
"""A switch of one environment that makes it another."""


@functools.cache
def family(name: str) -> dict[str, dict[str, dict[str, Any]]]:
    return read_yaml(Path(__file__).with_name(f"{name}.yml")).data


def is_tuned(source: str | None) -> bool:
    return str(source).startswith(_SOURCE)


def tuned_entry(algorithm: str, env_id: str, env_kwargs: Mapping[str, Any]) -> Entry:
    """That for the id or, failing that, for its latest earlier version. An empty one if there is none."""
    spec = gym.spec(bare_id(env_id))
    home = str(gym.registry.get(spec.id.replace("NoVel-", "-"), spec).entry_point)
    name = next((name for name, package in FAMILIES.items() if home.startswith(package)), None)
    if name is None or (name == "atari" and not is_atari(env_id, env_kwargs)):
        return Entry()
    if name == "atari":
        keys = ["atari"]
    else:
        task = next((twin for (one, on), twin in _TWINS.items() if one == spec.name and env_kwargs.get(on)), spec.name)
        keys = [f"{task}-v{version}" for version in range(spec.version or 0, -1, -1)]
    for key in keys:
        if algorithm in family(name).get(key, ()):
            options = copy.deepcopy(family(name)[key][algorithm])
            options["n_timesteps"] = options.pop("steps")
            return Entry(options, f"{_SOURCE} for {'Atari games' if name == 'atari' else key}")
    return Entry()
