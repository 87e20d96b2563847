"""From the name of an environment to the environment, or to a plain account of why there is none."""

import contextlib
import importlib
import os
import re
import sys
import traceback
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym

from canter.envs.atari.games import is_game, register_games
from canter.experiment.errors import RunError, described, nearest, shown

ATARI_FRAME_SKIP = 4
_VERSION = re.compile(r"-v\d+$", re.IGNORECASE)
_FETCH = re.compile(r"Fetch(Reach|Push|Slide|PickAndPlace)(Dense)?(-v\d+)?")


def bare_id(env_id: str) -> str:
    return env_id.rpartition(":")[2]


def without_version(env_id: str) -> str:
    return _VERSION.sub("", env_id)


def resolve_env(env_id: str, imports: Iterable[str] = ()) -> str:
    """The id with its version filled in. Imports `imports`, and then the module that the id names, if any."""
    import_modules(imports)
    module, colon, name = env_id.strip().rpartition(":")
    if colon:
        import_module(module, f"for {env_id}")
    _register_known(name)
    if name in gym.registry:
        return f"{module}{colon}{name}"

    oldest_first = sorted(gym.registry.values(), key=lambda spec: spec.version or 0)
    latest = {without_version(spec.id): spec.id for spec in oldest_first}
    if name in latest:
        return f"{module}{colon}{latest[name]}"
    match = nearest(without_version(name), latest)
    hint = f" Did you mean {module}{colon}{latest[match]}?" if match else ""
    if match is None or match.lower() != without_version(name).lower():
        hint += " For one of your own, or of another package, write module:Name-v0 or add --import MODULE."
    raise RunError(f"There is no environment {shown(env_id)}.{hint}")


def _register_known(name: str) -> None:
    """Environments that there are tuned settings for, and that Gymnasium does not know by itself."""
    try:
        register_games(name)
    except ImportError as error:
        raise RunError(described(error)) from error
    if name in gym.registry:
        return
    if "novel" in name.lower():
        from canter.envs.zoo import register_without_velocities

        register_without_velocities()
    elif _FETCH.fullmatch(name):
        import_module("gymnasium_robotics", f"for {name} (pip install gymnasium-robotics)")


def _module_of(typed: str) -> str:
    """The name of a module, which may have been typed as its file, such as `envs/mine.py`."""
    name = typed.strip()
    if re.search(r"[/\\]", name) or (name.endswith(".py") and os.path.isfile(name)):
        with contextlib.suppress(ValueError):  # it is on another drive
            name = ".".join(Path(os.path.relpath(name.removesuffix(".py"))).parts)
    if not all(name.split(".")):
        raise RunError(f"--import takes a module that is installed or under this folder, and not {shown(typed)}.")
    return name


def look_in(*folders: Path) -> None:
    """Lets modules be imported from there, as `python -m canter` has it, but behind what is installed."""
    sys.path += [str(folder) for folder in dict.fromkeys(folders) if str(folder) not in sys.path]


def import_modules(typed: Iterable[str]) -> list[str]:
    """Imports those that `--import` gave, and returns their names."""
    names = list(dict.fromkeys(map(_module_of, typed)))
    for name in names:
        import_module(name, "for --import")
    return names


def import_module(module: str, purpose: str) -> ModuleType:
    look_in(Path.cwd())
    try:
        return importlib.import_module(module)
    except (Exception, SystemExit) as error:
        raise RunError(f"Cannot import {shown(module)} {purpose}: {described(error)}.") from error


def is_game_of_any_kind(env_id: str) -> bool:
    return "AtariEnv" in str(gym.spec(bare_id(env_id)).entry_point)


def is_atari(env_id: str, env_kwargs: Mapping[str, Any] | None = None) -> bool:
    """Whether it is a game that shows its screen in colour, as the Atari wrappers need."""
    return is_game(bare_id(env_id)) and (env_kwargs or {}).get("obs_type", "rgb") == "rgb"


def make_envs(env_id: str, n_envs: int, seed: int, **options: Any) -> Any:
    """`make_vec_env`, for an id that `resolve_env` gave."""
    from canter.envs.make import make_vec_env  # with PyTorch, which a mistyped id should not have to wait for

    try:
        return make_vec_env(bare_id(env_id), n_envs, seed, **options)
    except RunError:
        raise
    except (ImportError, gym.error.DependencyNotInstalled) as error:
        raise RunError(f"{env_id} needs a package that is missing: {described(error)}.") from error
    except Exception as error:
        raise RunError(f"Cannot make {env_id}: {type(error).__name__}: {_cause(error)}.") from error


def _cause(error: Exception) -> str:
    """A bare `assert` has no message, so its place must do."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return described(error) if str(error) else f"in {last.filename}, line {last.lineno}"


def time_limit(env_id: str) -> int | None:
    return gym.spec(bare_id(env_id)).max_episode_steps
