"""A whole vector environment: its wrappers, and the way to the environments under them."""

import pickle
import sys
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

from canter.envs.base import VecEnvWrapper
from canter.envs.dummy import DummyVecEnv
from canter.envs.gymnasium_vector import GymnasiumVecEnv
from canter.envs.lookup import is_kind, vec_layers
from canter.envs.pools import ADAPTERS
from canter.envs.resume.copies import put_copy, take_copy
from canter.envs.resume.single import abandon_episode, capture_one, restore_one, track_one
from canter.envs.resume.survey import Survey, layers_of, saves_itself
from canter.envs.subproc import SubprocVecEnv
from canter.store.state import ResumeWarning

_TRACKED: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()
_ERRAND = "_canter_errand"


def track(venv: Any) -> None:
    """Start the journals that `capture_env` needs, best before the first reset. Calling it again does nothing."""
    stack = _Stack(venv)
    if _TRACKED.get(id(stack.core)) is not stack.core:
        journals = stack.apply(track_one, [(stack.count,)] * stack.count, lasting=True)
        if isinstance(stack.core, GymnasiumVecEnv):
            stack.core._has_journals = all(journals)
        _TRACKED[id(stack.core)] = stack.core


def capture_env(venv: Any, folder: Path) -> dict[str, Any]:
    """The state of a vector environment between two steps, as plain data. The run goes on as it would have."""
    track(venv)
    stack = _Stack(venv)
    return {
        "classes": stack.classes,
        "count": stack.count,
        "envs": stack.apply(capture_one, [(folder, stack.has_workers)] * stack.count),
        "layers": take_copy(stack.layers, Survey(stack.layers, stack.others), folder),
    }


def restore_env(venv: Any, data: dict[str, Any], folder: Path) -> Any | None:
    """Bring a vector environment that is built like the captured one to its state.

    Returns None if the episodes go on. Otherwise it warns, restores what it can, such as statistics, resets all the
    environments and returns their observations.
    """
    track(venv)
    stack = _Stack(venv)
    if (stack.classes, stack.count) != (data["classes"], data["count"]):
        now, then = (" around ".join(classes) for classes in (stack.classes, data["classes"]))
        return _start_anew(venv, stack, [f"it is now {now} of {stack.count}, and was {then} of {data['count']}"])
    outcomes = stack.apply(restore_one, [(each, folder, stack.count) for each in data["envs"]])
    names = [f"env {index} ({each['classes'][-1]})" for index, each in enumerate(data["envs"])]
    is_another = any(outcome.is_another for outcome in outcomes)
    problems = [] if is_another else put_copy(stack.layers, data["layers"], folder, others=stack.others)
    failures = [f"{name} {outcome.failure}" for name, outcome in zip(names, outcomes) if outcome.failure]
    if stack.obstacle or failures:
        return _start_anew(venv, stack, [stack.obstacle] if stack.obstacle else failures)
    problems += [f"{name} {outcome.caveat}" for name, outcome in zip(names, outcomes) if outcome.caveat]
    if sealed := Survey(stack.layers[: len(vec_layers(venv)) - 1], [*stack.layers, *stack.others]).sealed:
        problems.append(f"a wrapper holds a {type(sealed[0]).__name__}, whose state no checkpoint holds")
    if problems:
        _warn(f"The episodes go on from the checkpoint, but perhaps not exactly: {_some(problems)}.")
    return None


def _start_anew(venv: Any, stack: "_Stack", reasons: list[str]) -> Any:
    _warn(f"The environment cannot be restored, so new episodes start: {_some(reasons)}.")
    stack.apply(abandon_episode, [()] * stack.count)
    return venv.reset()


def _some(reasons: list[str]) -> str:
    return "; ".join(reasons[:3]) + (f"; and {len(reasons) - 3} more" if reasons[3:] else "")


def _warn(message: str) -> None:
    advice = "An environment can save its own state with `_capture_state` and `_restore_state`: see docs/resume.md."
    warnings.warn(f"{message} {advice}", ResumeWarning, stacklevel=4)


class _Stack:
    """The parts of a vector environment.

    :ivar layers: what is copied by its attributes, from the outside in.
    :ivar others: what those refer to, and is seen to in another way.
    :ivar obstacle: why the environments are out of reach, if they are.
    """

    def __init__(self, venv: Any) -> None:
        self.layers = vec_layers(venv)
        self.core = core = self.layers[-1]
        self.classes = [type(layer).__name__ for layer in self.layers]
        self.envs: Sequence[Any] = []
        self.others: list[Any] = []
        self.remote: Any = None
        self.obstacle: str | None = None
        if isinstance(core, SubprocVecEnv):
            self.remote = core
        elif is_kind(core, DummyVecEnv):
            self.envs = core.envs
        elif isinstance(core, VectorEnv):  # under somebody's own adapter
            self._enter(self.layers.pop())
        elif isinstance(core, GymnasiumVecEnv) and type(core) not in ADAPTERS.values():
            self._enter(core.env)
        elif not (saves_itself(core) or isinstance(core, VecEnvWrapper)):  # which has no environment yet
            self.obstacle = f"{type(core).__name__} gives no way to the state of its environments"
            self.others += layers_of(core.env) if isinstance(core, GymnasiumVecEnv) else []
        self.others += [self.envs, *(layer for env in self.envs for layer in layers_of(env))]
        self.has_workers = self.remote is not None
        self.count = self.remote.num_envs if self.has_workers else len(self.envs)

    def _enter(self, vector: VectorEnv) -> None:
        *wrappers, inner = layers_of(vector)
        if isinstance(inner, AsyncVectorEnv):  # which keeps nothing from one step to the next
            self.layers, self.remote = self.layers + wrappers, inner
            self.others.append(inner)
        elif isinstance(inner, SyncVectorEnv):
            self.layers, self.envs = [*self.layers, *wrappers, inner], inner.envs
            self.others.append(inner.env_fns)
        else:
            self.envs = [vector]

    def apply(self, function: Callable[..., Any], arguments: list[tuple[Any, ...]], lasting: bool = False) -> list[Any]:
        """`function(env, *arguments[i])` for each environment i, in its own process."""
        if isinstance(self.remote, SubprocVecEnv):
            return self.remote._apply(function, arguments, lasting=lasting)
        if self.remote is None:
            return [function(env, *each) for env, each in zip(self.envs, arguments, strict=True)]
        self.remote.call("__setattr__", _ERRAND, None)  # on the outermost wrapper, where `set_attr` then finds it
        self.remote.set_attr(_ERRAND, [_Errand(function, each) for each in arguments])
        results = self.remote.call(_ERRAND)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return [pickle.loads(result) for result in results]


class _Errand:
    """Runs a function on the environment in a worker of Gymnasium's, which can only call that one's attributes."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self.work = pickle.dumps((function, arguments))  # a pipe's own pickler would put tensors in shared memory

    def __call__(self) -> Any:
        try:
            callers = sys._getframe(1).f_locals.values()
            env = next(each for each in callers if getattr(each, "__dict__", {}).get(_ERRAND) is self)
            delattr(env, _ERRAND)
            function, arguments = pickle.loads(self.work)
            return pickle.dumps(function(env, *arguments))
        except Exception as error:  # raising it would end the worker
            return RuntimeError(f"A worker of the AsyncVectorEnv could not save or restore its state: {error!r}")
