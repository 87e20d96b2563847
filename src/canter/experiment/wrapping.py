"""A run's environments, in their wrappers.

From the inside out, as in the RL Zoo: `Monitor`, `env_wrapper`, the VecEnv, `vec_env_wrapper`, `VecNormalize`, the
stack of frames. Off-policy algorithms have the last two the other way round.
"""

import contextlib
import dataclasses
import math
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from canter.envs.atari.limit import ALE_NAME, USUAL_LIMIT
from canter.envs.atari.wrappers import USUAL_WAYS, AtariWrapper, EpisodicLifeEnv, MaxAndSkipEnv
from canter.envs.frame_stack import VecFrameStack
from canter.envs.lookup import is_wrapped, unwrap_wrapper
from canter.envs.monitor import Monitor
from canter.envs.zoo import FrameSkip, TruncatedOnSuccessWrapper
from canter.experiment.config.keywords import Signature, checked_keywords, signature_of, slips_explained
from canter.experiment.config.names import Scope, built
from canter.experiment.config.parts import Part, parts_of
from canter.experiment.config.scripts import module_name, objects_of
from canter.experiment.env_options import checked_env_options
from canter.experiment.environments import (
    ATARI_FRAME_SKIP,
    bare_id,
    import_modules,
    is_game_of_any_kind,
    make_envs,
    resolve_env,
    time_limit,
)
from canter.experiment.errors import RunError, at, described
from canter.experiment.settings import ATARI_STACK, PART_KEYS, Settings, check_trusted

ATARI_SHAPE = (ATARI_STACK, 84, 84)
"""What a model sees of a game in the Atari wrappers."""
_ATARI_FRAMES_A_SECOND = 60
_SKIP = ATARI_FRAME_SKIP
"""The default of each wrapper that skips frames."""
_SKIPPERS = {AtariWrapper: "frame_skip", MaxAndSkipEnv: "skip", FrameSkip: "skip"}
_SKIPPERS |= {gym.wrappers.MaxAndSkipObservation: "skip"}
_OF_GYMNASIUM_MAKE = {"max_episode_steps": int | None, "disable_env_checker": bool | None, "render_mode": str | None}
_REPORT_SUCCESS = ("gym.envs.robotics", "gymnasium_robotics.envs.fetch", "panda_gym.envs", "ParkingEnv")


def scope_of(settings: Settings, *, trust: bool = False) -> Scope:
    """Loads the run's modules and Python config file. Without `trust`, this process must have loaded them before."""
    script = settings.script
    modules = [*settings.imports, *filter(None, [settings.env.rpartition(":")[0]])]
    needed = modules if script is None else [*modules, module_name(script["text"])]
    if not all(name in sys.modules for name in needed):
        check_trusted(settings, "The run", trust)
    import_modules(settings.imports)
    objects = objects_of(script)
    resolve_env(settings.env)
    return Scope(modules, objects, trust=trust)


def _creator_of(env_id: str) -> Any:
    creator: Any = gym.spec(bare_id(env_id)).entry_point
    with contextlib.suppress(Exception):  # making the environment will say what is wrong
        creator = gym.envs.registration.load_env_creator(creator) if isinstance(creator, str) else creator
    return creator


def env_arguments(env_id: str, env_kwargs: Any, scope: Scope) -> dict[str, Any]:
    """`env_kwargs`, checked against what the environment takes."""
    if not env_kwargs:
        return {}
    hints, is_open = signature_of(_creator_of(env_id))
    with at("env_kwargs"):
        return checked_keywords("env_kwargs", env_kwargs, Signature(hints | _OF_GYMNASIUM_MAKE, is_open), scope)


def monitor_arguments(env_id: str, monitor_kwargs: Any, scope: Scope) -> dict[str, Any]:
    """`monitor_kwargs`, checked. The tasks that have a goal to reach record whether it was."""
    with at("monitor_kwargs"):
        arguments = checked_keywords("monitor_kwargs", monitor_kwargs, signature_of(Monitor, given=2), scope)
    home = str(gym.spec(bare_id(env_id)).entry_point)
    if "info_keywords" not in arguments and any(name in home for name in _REPORT_SUCCESS):
        return monitor_arguments(env_id, {**(monitor_kwargs or {}), "info_keywords": ["is_success"]}, scope)
    return arguments


def time_limit_of(settings: Settings) -> int | None:
    """The environment's own, in the steps that it counts itself."""
    limit = settings.env_kwargs.get("max_episode_steps") or time_limit(settings.env)
    return None if limit == -1 else limit


def without_window(settings: Settings) -> Settings:
    """For environments that are not watched, or whose frames canter shows itself."""
    env_kwargs = {key: value for key, value in settings.env_kwargs.items() if (key, value) != ("render_mode", "human")}
    return dataclasses.replace(settings, env_kwargs=env_kwargs)


def without_frames(settings: Settings) -> Settings:
    """For environments that only a wrapper or a callback could render. A render mode halves LunarLander's speed."""
    may_be_rendered = "render_mode" in settings.env_kwargs or any(getattr(settings, key) for key in PART_KEYS)
    if may_be_rendered or "render_mode" not in signature_of(_creator_of(settings.env)).hints:
        return settings
    return dataclasses.replace(settings, env_kwargs={**settings.env_kwargs, "render_mode": None})


@dataclasses.dataclass(frozen=True)
class Stack:
    """Makes the environments of a run."""

    settings: Settings
    scope: Scope
    outermost: Callable[[gym.Env], gym.Env] | None = None
    """Wraps each environment after the run's own wrappers."""

    @property
    def wrappers(self) -> list[Part]:
        parts = parts_of("env_wrapper", self.settings.env_wrapper, self.scope)
        is_implied = self.settings.atari and all(part.maker is not AtariWrapper for part in parts)
        parts = [Part("AtariWrapper", AtariWrapper, {}), *parts] if is_implied else parts
        return self._with_options(parts, AtariWrapper, USUAL_WAYS)

    def _options(self, *keys: str) -> dict[str, Any]:
        options = checked_env_options(self.settings.env_options, "env_options")
        return {key: options[key] for key in keys if key in options}

    def _with_options(self, parts: list[Part], wrapper: type, keys: Iterable[str]) -> list[Part]:
        options = self._options(*keys)
        return [one._replace(arguments=options | one.arguments) if one.maker is wrapper else one for one in parts]

    @property
    def has_longer_games(self) -> bool:
        """Whether a game has been given a limit, and one above the usual."""
        return max(self._options("max_episode_frames").values(), default=0) > USUAL_LIMIT

    @property
    def frames_a_step(self) -> int:
        """What the monitor and the time limit count on each of the agent's steps."""
        skippers = [part for part in self.wrappers if isinstance(part.maker, type) and part.maker in _SKIPPERS]
        return math.prod(max(part.arguments.get(_SKIPPERS[part.maker], _SKIP), 1) for part in skippers)

    def make(
        self,
        n_envs: int,
        seed: int,
        scale: Callable[[Any], Any],
        *,
        monitor_dir: Path | None = None,
        max_steps: int | None = None,
        core: Any = None,
    ) -> Any:
        """A VecEnv whose environment i is seeded with `seed + i`.

        :param scale: adds the `VecNormalize`, if there is to be one.
        :param max_steps: the agent's steps after which an episode is cut short, in place of the environment's limit.
        :param core: a VecEnv to wrap, in place of copies of the Gymnasium environment.
        """
        settings, padding = self.settings, self._options("frame_stack_padding")
        envs = self._vector(n_envs, seed, monitor_dir, max_steps) if core is None else core
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(envs.close)
            parts = parts_of("vec_env_wrapper", settings.vec_env_wrapper, self.scope)
            for index, part in enumerate(self._with_options(parts, VecFrameStack, padding)):
                with at("vec_env_wrapper", index):
                    envs = part.make(envs)
            # A replay buffer stores what VecNormalize was given, and `atari` counts its stack among the wrappers.
            if settings.frame_stack is None or "buffer_size" in settings.options:
                envs = scale(_stacked(envs, settings.frames, padding))
            else:
                envs = _stacked(scale(envs), settings.frames, padding)
            on_failure.pop_all()
        rate = _ATARI_FRAMES_A_SECOND if settings.atari else envs.metadata.get("render_fps")
        if rate and self.frames_a_step > 1:
            envs.metadata = {**envs.metadata, "render_fps": max(rate // self.frames_a_step, 1)}
        return envs

    def _vector(self, n_envs: int, seed: int, monitor_dir: Path | None, max_steps: int | None) -> Any:
        settings, wrappers = self.settings, self.wrappers
        env_kwargs = built(env_arguments(settings.env, settings.env_kwargs, self.scope))
        if max_steps is not None:
            env_kwargs["max_episode_steps"] = max_steps * self.frames_a_step
        skips = any(part.maker is AtariWrapper and part.arguments.get("frame_skip", _SKIP) > 1 for part in wrappers)
        if skips and settings.atari:
            env_kwargs.setdefault("frameskip", 1)  # ALE/Pong-v5 would skip frames twice
        for frames in self._options("max_episode_frames").values() if is_game_of_any_kind(settings.env) else ():
            env_kwargs.setdefault(ALE_NAME, frames)
        may_end_early = not is_game_of_any_kind(settings.env) and any(map(_may_end_episodes, wrappers))

        def wrap(env: gym.Env) -> gym.Env:
            for index, part in enumerate(wrappers, len(settings.env_wrapper) - len(wrappers)):
                with at("env_wrapper", index):
                    env = part.make(env)
            env = RecordEarlyEnds(env) if may_end_early and not is_wrapped(env, EpisodicLifeEnv) else env
            return env if self.outermost is None else self.outermost(env)

        monitor_kwargs = built(monitor_arguments(settings.env, settings.monitor_kwargs, self.scope))
        options = {"env_kwargs": env_kwargs, "monitor_dir": monitor_dir, "monitor_kwargs": monitor_kwargs}
        with (
            slips_explained("env_kwargs", _creator_of(settings.env))
            if settings.env_kwargs
            else contextlib.nullcontext()
        ):
            return make_envs(settings.env, n_envs, seed, wrapper_class=wrap, **options)


def _stacked(envs: Any, frames: int, options: dict[str, Any]) -> Any:
    try:
        return envs if frames == 1 else VecFrameStack(envs, frames, **options)
    except (AssertionError, TypeError, MemoryError) as error:
        with at("frame_stack"):
            raise RunError(f"Cannot stack frames: {described(error)}.") from error


def _may_end_episodes(part: Part) -> bool:
    is_stock = str(getattr(part.maker, "__module__", "")).startswith(("canter.", "gymnasium."))
    return not is_stock or part.maker in (gym.wrappers.TimeLimit, TruncatedOnSuccessWrapper)


class RecordEarlyEnds(gym.Wrapper):
    """Has the `Monitor` record an episode that a wrapper outside it ends. An evaluation would wait for that forever."""

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        seen, reward, terminated, truncated, info = self.env.step(action)
        if (terminated or truncated) and "episode" not in info:
            monitor = unwrap_wrapper(self.env, Monitor)
            if isinstance(monitor, Monitor) and not monitor.needs_reset:
                info = {**info, "episode": monitor._end_episode(info)}
        return seen, reward, terminated, truncated, info
