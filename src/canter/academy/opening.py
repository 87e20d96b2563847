"""From `--env` to a world."""

import contextlib
import dataclasses
import functools
import importlib.util
import os
import re
import sys
import traceback
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from canter.academy.agent import Agent
from canter.academy.copies import Copies
from canter.academy.settings.flags import SLOW
from canter.academy.settings.schema import EngineSettings, EnvSettings, RunSettings, SettingsWarning
from canter.academy.unity import UnityWorld, find_build, is_build
from canter.academy.world import World
from canter.experiment.environments import bare_id, import_module, look_in, resolve_env
from canter.experiment.errors import RunError, described, shown, suggestion
from canter.experiment.values import parse_assignments

_NAMED = re.compile(r"(?P<module>.+\.py|[^\W\d][\w.]*):(?P<name>[^\W\d]\w*)")
_LIKE_A_BUILD = re.compile(r".*\.(app|exe|x86|x86_64)|[.~/\\].*|.*\\.*|(?!.*-v\d+$).*/.*", re.IGNORECASE)
_FOR_ANY_WORLD = ("env_path", "env_args", "num_envs", "seed", "timeout_wait", "no_graphics")
_HOW_TO_WATCH = " To watch, give an Academy a render method, or another environment --env-args render_mode=human."


def open_world(settings: RunSettings, log_folder: Path | None = None) -> World:
    """The world that `env_settings.env_path` names, or without that the Unity editor's.

    It is a Unity build; `module:name` or `file.py:name` for a world, a PettingZoo or Gymnasium environment, or a class
    or function that makes one; or a Gymnasium or PettingZoo id. Naming a module imports it.

    :param log_folder: for the logs of Unity's players.
    """
    typed = settings.env_settings.env_path
    if typed is not None and typed.endswith(".py") and not os.access(typed, os.X_OK):
        raise RunError(f"--env needs a name in {typed} too, as in {typed}:MyAcademy.")
    if typed is None or is_build(typed):
        return UnityWorld.from_settings(settings, log_folder)
    if named := _NAMED.fullmatch(typed := typed.strip()):
        module = named_module(named["module"], typed)
        if hasattr(module, named["name"]):
            return _python_world(getattr(module, named["name"]), typed, settings)
        try:
            resolve_env(named["name"])
        except RunError:
            raise RunError(f"{named['module']} has no {named['name']}. {_offer(module, named['name'])}") from None
        typed = named["name"]
    try:
        env_id = bare_id(resolve_env(typed))
    except RunError as error:
        if maker := _from_pettingzoo(typed):
            return _python_world(maker, typed, settings)
        if os.path.exists(typed) or _LIKE_A_BUILD.fullmatch(typed):
            find_build(typed)
        cause = str(error).partition(" For one of your own")[0]
        kinds = "--env takes a Unity build, module:Class, file.py:Class, a Gymnasium or PettingZoo id, or module:Id-v0."
        if "/" in typed and importlib.util.find_spec("pettingzoo") is None:
            kinds += " PettingZoo is not installed: for its games, run: pip install pettingzoo"
        raise RunError(f"{cause} {_with_colon(typed) or kinds}") from error

    import gymnasium

    return _python_world(functools.partial(gymnasium.make, env_id), env_id, settings)


def _with_colon(typed: str) -> str | None:
    """For what looks like a module or a dotted name. Nothing is imported to make sure."""
    if not re.fullmatch(r"[^\W\d]\w*(\.\w+)+", typed):
        return None
    module, _, name = typed.rpartition(".")
    meant = f"{module}:{name}" if name[0].isupper() or name.endswith("env") else f"{typed}:env"
    return f"A colon parts a module from the class or function in it, as in {meant}."


def adopt_world(given: Any, settings: RunSettings) -> World:
    """The world for what was handed to `learn`."""
    if settings.env_settings.env_path is not None:
        _warn(f"env_path ({settings.env_settings.env_path}) has no effect, since learn was given a world.")
    return _python_world(given, getattr(given, "__name__", type(given).__name__), settings)


def is_maker(given: Any) -> bool:
    """Whether it makes a world or an environment, and is not one itself."""
    return isinstance(given, type) or (callable(given) and not hasattr(given, "step"))


def _python_world(given: Any, name: str, settings: RunSettings) -> World:
    env = settings.env_settings
    if not is_maker(given):
        if env.num_envs > 1 or env.env_args:
            option = "--num-envs" if env.num_envs > 1 else "--env-args"
            raise RunError(f"{option} needs a class or a function to call, and {name} is ready-made.")
        world = _as_world([given], name, settings)
    else:
        arguments = _arguments(env.env_args)
        if env.seed >= 0:
            from canter.training.engine import set_random_seed

            set_random_seed(env.seed)  # a constructor may draw from the global generators
        with contextlib.ExitStack() as undo:
            made = []
            for _ in range(env.num_envs):
                made.append(each := _made(given, arguments, name))
                undo.callback(getattr(each, "close", int))
            if len(set(map(id, made))) < len(made):
                raise RunError(f"--num-envs needs a new environment from each call, and {name} gives the same one.")
            world = _as_world(made, name, settings)
            undo.pop_all()
    _apply_engine_settings(world.worlds[0] if isinstance(world, Copies) else world, name, settings)
    return world


def _arguments(env_args: tuple[str, ...]) -> dict[str, Any]:
    for text in env_args:
        if not re.fullmatch(r"(--)?[\w.-]+=.+", text, re.DOTALL):
            raise RunError(f"For a Python environment --env-args takes key=value, such as size=5, not {shown(text)}.")
    return parse_assignments(text.removeprefix("--") for text in env_args)


def _made(maker: Callable[..., Any], arguments: dict[str, Any], name: str) -> Any:
    try:
        return maker(**arguments)
    except RunError:
        raise
    except Exception as error:
        raise RunError(f"Cannot make {name}: {_cause(error)}.") from error


def _as_world(made: list[Any], name: str, settings: RunSettings) -> World:
    import gymnasium

    if isinstance(first := made[0], gymnasium.Env):
        from canter.academy.adapters.gymnasium import GymnasiumWorld

        return GymnasiumWorld(iter(made).__next__, len(made))
    if not isinstance(first, World):
        if isinstance(first, Agent):
            raise RunError(f"{name} is an Agent. Name the Academy that adds it, or a function that returns one.")
        # Spaces that are methods are what tells PettingZoo's environments, and their wrappers, from all others.
        if not callable(getattr(first, "observation_space", None)):
            raise RunError(
                f"{name} gives {shown(first)}, and not an Academy, or a PettingZoo or Gymnasium environment."
            )

        from canter.academy.adapters.pettingzoo import PettingZooWorld

        is_contest = any(each and each.self_play for each in (*settings.behaviors.values(), settings.default_settings))
        made = [PettingZooWorld(each, is_contest=is_contest) for each in made]
    return made[0] if len(made) == 1 else Copies(made)


def _from_pettingzoo(env_id: str) -> Callable[..., Any] | None:
    """Its later releases have a registry. The parallel form of a game is the quicker."""
    if "/" not in env_id or importlib.util.find_spec("pettingzoo") is None:
        return None
    library = importlib.import_module("pettingzoo")
    kinds = [kind for kind in ("parallel", "aec") if env_id in getattr(library, f"{kind}_registry", ())]
    return functools.partial(library.make, kinds[0], env_id) if kinds else None


def _apply_engine_settings(world: World, name: str, settings: RunSettings) -> None:
    """A `time_scale` below the default, as from `--slow`, asks to watch."""
    engine, used = settings.engine_settings, list(_FOR_ANY_WORLD)
    is_slow = engine.time_scale < EngineSettings.time_scale and not engine.no_graphics
    if is_slow and getattr(world, "can_render", False):
        world.show(engine.time_scale)  # type: ignore[attr-defined]
        used += ["time_scale", *(key for key, value in SLOW.items() if getattr(engine, key) == value)]
    unused = [
        field.name
        for given, usual in ((settings.env_settings, EnvSettings()), (engine, EngineSettings()))
        for field in dataclasses.fields(usual)
        if field.name not in used and getattr(given, field.name) != getattr(usual, field.name)
    ]
    if unused:
        why = "is open already" if isinstance(world, UnityWorld) else "is not a Unity build"
        advice = _HOW_TO_WATCH if "time_scale" in unused and is_slow and not isinstance(world, UnityWorld) else ""
        _warn(f"These settings have no effect, since {name} {why}: {', '.join(unused)}.{advice}")


def _warn(message: str) -> None:
    warnings.warn(message, SettingsWarning, stacklevel=4)


def named_module(typed: str, whole: str, flag: str = "--env") -> ModuleType:
    """A module's name or file, which is part of `whole`, the value of `flag`."""
    if not typed.endswith(".py"):
        return import_module(typed, f"for {flag}={whole}")
    path = Path(typed).expanduser().resolve()
    if not path.is_file():
        raise RunError(f"There is no file {typed}, which {flag} names.")
    name = path.stem
    if "." in name or not _leads_to(name, path):
        name = f"env_{zlib.crc32(os.fsencode(path)):08x}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise RunError(f"Cannot import {typed}: {_cause(error)}.") from error
    return sys.modules[name]


def _leads_to(name: str, path: Path) -> bool:
    """Whether `import name` means this file, so that its neighbours get the same classes."""
    look_in(path.parent, Path.cwd())
    importlib.invalidate_caches()
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(name)
        return spec is not None and spec.origin is not None and Path(spec.origin).resolve() == path
    return False


def _offer(module: ModuleType, name: str) -> str:
    public = {key: value for key, value in vars(module).items() if callable(value) and not key.startswith("_")}
    own = [key for key, value in public.items() if getattr(value, "__module__", None) == module.__name__]
    return suggestion(name, own or public) if public else "It defines no class or function."


def _cause(error: BaseException) -> str:
    frames = [each for each in traceback.extract_tb(error.__traceback__)[1:] if not each.filename.startswith("<")]
    place = f" (in {frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {described(error)}{place}"
