"""From the name of an environment to the environment, or to a plain account of why there is none."""

import importlib
import os
import re
import sys
from typing import Any

import gymnasium as gym

from canter.experiment.errors import RunError, described, nearest, shown

_ATARI = re.compile(r"ALE/.*|\w+NoFrameskip-v\d")
_VERSION = re.compile(r"-v\d+$")


def names_a_module(env_id: str) -> bool:
    """Whether making this environment imports a module of the id's choosing, as Gymnasium's `module:Env-v0` does."""
    return ":" in env_id


def resolve_env(env_id: str) -> str:
    """The id with its version filled in. Imports the module that it names, if any."""
    module, colon, name = env_id.strip().rpartition(":")
    if colon:
        _import_named(module, env_id)
    elif _ATARI.fullmatch(name):
        try:
            importlib.import_module("ale_py")  # which registers the games
        except ImportError as error:
            raise RunError(f"{name} needs a package that is missing; run: pip install ale-py") from error
    if name in gym.registry:
        return f"{module}{colon}{name}"

    oldest_first = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
    latest = {_VERSION.sub("", spec.id): spec.id for spec in oldest_first}
    if name in latest:
        return f"{module}{colon}{latest[name]}"
    match = nearest(_VERSION.sub("", name), latest)
    hint = f"Did you mean {module}{colon}{latest[match]}?" if match else "For one of your own, write module:Name-v0."
    raise RunError(f"There is no environment {shown(env_id)}. {hint}")


def _import_named(module: str, env_id: str) -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # as `python -m canter` has it, but behind what is installed
    try:
        importlib.import_module(module)
    except Exception as error:
        raise RunError(f"Cannot import {shown(module)} for {env_id}: {described(error)}.") from error


def make_envs(env_id: str, n_envs: int, seed: int, **options: Any) -> Any:
    """`make_vec_env`, for an id that `resolve_env` gave."""
    from canter.envs.make import make_vec_env  # with PyTorch, which a mistyped id should not have to wait for

    try:
        return make_vec_env(env_id.rpartition(":")[2], n_envs, seed, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise RunError(f"{env_id} needs a package that is missing: {described(error)}.") from error
    except Exception as error:
        raise RunError(f"Cannot make {env_id}: {type(error).__name__}: {described(error)}.") from error


def time_limit(env_id: str) -> int | None:
    return gym.spec(env_id.rpartition(":")[2]).max_episode_steps
