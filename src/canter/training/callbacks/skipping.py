"""The steps on which a callback would only count, so that they can be taken many at once and counted afterwards."""

import math
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from canter.training.callbacks.base import BaseCallback, CallbackList, EventCallback
from canter.training.callbacks.evaluate import EvalCallback
from canter.training.callbacks.periodic import CheckpointCallback, EveryNTimesteps
from canter.training.callbacks.progress import ProgressBarCallback


def _only_goes_on(self: Any) -> bool:
    return True


def _documented_and_goes_on(self: Any) -> bool:
    """A docstring moves the constants."""
    return True


def _before_multiple(callback: Any, name: str) -> float:
    every = vars(callback).get(name)
    if type(every) is not int or hasattr(type(callback), name):
        return 0
    return math.inf if every <= 0 and name == "eval_freq" else -(callback.n_calls + 1) % max(abs(every), 1)


def _before_timestep(callback: Any) -> float:
    model = callback.model
    wait = (callback.last_time_trigger + callback.n_steps - model.num_timesteps) / model.n_envs
    return wait if wait == math.inf else max(math.ceil(wait) - 1, 0)


_IDLE_STEPS: dict[Any, Callable[[Any], float]] = {
    CallbackList._on_step: lambda each: min(map(idle_steps, each.callbacks), default=math.inf),
    CheckpointCallback._on_step: lambda each: _before_multiple(each, "save_freq"),
    EvalCallback._on_step: lambda each: _before_multiple(each, "eval_freq"),
    EveryNTimesteps._on_step: _before_timestep,
    ProgressBarCallback._on_step: lambda _: math.inf,
}
_LIST_STEP, _BAR_STEP = CallbackList._on_step, ProgressBarCallback._on_step
_ON_EACH_STEP = ("on_step", "update_locals", "update_child_locals")
_STOCK = {
    getattr(cls, name) for cls in (BaseCallback, CallbackList, EventCallback, EvalCallback) for name in _ON_EACH_STEP
}


def _outline(code: CodeType) -> tuple[Any, ...]:
    return code.co_code, code.co_argcount, [constant is True for constant in code.co_consts]


_GOING_ON = [_outline(function.__code__) for function in (_only_goes_on, _documented_and_goes_on)]
"""As this Python compiles them."""


def _returns_true(function: Any) -> bool:
    """Whether `return True` is all of it. A decorator's proxy may show the `__code__` of what it wraps."""
    return type(function) is FunctionType and _outline(function.__code__) in _GOING_ON


def _is_told_plainly(callback: Any) -> bool:
    """Whether handing a step to it and to all that it holds runs none of the user's code, `_on_step` aside."""
    return (
        isinstance(callback, BaseCallback)
        and all(getattr(type(callback), name) in _STOCK and name not in vars(callback) for name in _ON_EACH_STEP)
        and all(map(_is_told_plainly, callback._child_callbacks()))
    )


def idle_steps(callback: Any) -> float:
    """On how many of the coming steps it is certain to do nothing but count."""
    if not _is_told_plainly(callback) or "_on_step" in vars(callback):
        return 0
    on_step = type(callback)._on_step
    if on_step in _IDLE_STEPS:
        return _IDLE_STEPS[on_step](callback)
    return math.inf if _returns_true(on_step) else 0


def busiest(callback: Any) -> Any:
    """It or, of a list, the member with the fewest `idle_steps`."""
    if type(callback) is CallbackList and callback.callbacks:
        return busiest(min(callback.callbacks, key=idle_steps))
    return callback


def count_steps(callback: Any, steps: int) -> None:
    """Does what `on_step` would have done on this many idle steps, which the model has taken."""
    callback.n_calls += steps
    callback.num_timesteps = callback.model.num_timesteps
    on_step = type(callback)._on_step
    if on_step is _LIST_STEP:
        for member in callback.callbacks:
            count_steps(member, steps)
    elif on_step is _BAR_STEP:
        callback._on_step()
