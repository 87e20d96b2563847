"""From the name of an environment to the environment, or to a plain account of why there is none."""

import importlib
import os
import re
import sys
from typing import Any

import gymnasium as gym

from canter.envs.atari.games import is_game, register_games
from canter.experiment.errors import RunError, described, nearest, shown

ATARI_FRAME_SKIP = 4
_ATARI_STACK = 4
ATARI_SHAPE = (_ATARI_STACK, 84, 84)
"""What a model sees of a game in the Atari wrappers."""
_ATARI_FRAMES_A_SECOND = 60
_VERSION = re.compile(r"-v\d+$")


def names_a_module(env_id: str) -> bool:
    """Whether making this environment imports a module of the id's choosing, as Gymnasium's `module:Env-v0` does."""
    return ":" in env_id


def resolve_env(env_id: str) -> str:
    """The id with its version filled in. Imports the module that it names, if any."""
    module, colon, name = env_id.strip().rpartition(":")
    if colon:
        _import_named(module, env_id)
    try:
        register_games(name)
    except ImportError as error:
        raise RunError(described(error)) from error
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


def is_atari(env_id: str) -> bool:
    return is_game(env_id.rpartition(":")[2])


def make_envs(env_id: str, n_envs: int, seed: int, *, atari: bool = False, **options: Any) -> Any:
    """`make_vec_env`, for an id that `resolve_env` gave. With `atari`, in the Atari wrappers and a stack of frames."""
    from canter.envs.make import make_vec_env  # with PyTorch, which a mistyped id should not have to wait for

    try:
        return (_stacked_games if atari else make_vec_env)(env_id.rpartition(":")[2], n_envs, seed, **options)
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise RunError(f"{env_id} needs a package that is missing: {described(error)}.") from error
    except Exception as error:
        raise RunError(f"Cannot make {env_id}: {type(error).__name__}: {described(error)}.") from error


def _stacked_games(env_id: str, n_envs: int, seed: int, **options: Any) -> Any:
    from canter.envs.frame_stack import VecFrameStack
    from canter.envs.make import make_atari_env

    options["env_kwargs"] = options.get("env_kwargs", {}) | {"frameskip": 1}  # ALE/Pong-v5 would skip frames twice
    games = make_atari_env(env_id, n_envs, seed, wrapper_kwargs={"frame_skip": ATARI_FRAME_SKIP}, **options)
    envs = VecFrameStack(games, _ATARI_STACK)
    envs.metadata["render_fps"] = _ATARI_FRAMES_A_SECOND // ATARI_FRAME_SKIP
    return envs


def time_limit(env_id: str) -> int | None:
    return gym.spec(env_id.rpartition(":")[2]).max_episode_steps
