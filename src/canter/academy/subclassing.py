"""Catching the slips in a user's subclass that would otherwise be ignored in silence."""

import difflib
import inspect
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from canter.experiment.errors import RunError, shown

LARGEST_REWARD = 3e38
"""Records hold float32."""
_LIKE_A_HOOK = 0.93
"""About one letter is wrong. A helper such as `agent_resting` is further off."""


def check_hooks(cls: type, base: type, other_names: Mapping[str, tuple[str, ...]]) -> None:
    """Refuses a class that has a hook under a name from Unity, or misspelled, which nothing here would call."""
    own = [name for name in vars(cls) if name[0] != "_" and not hasattr(base, name)]
    for hook, others in other_names.items():
        if getattr(cls, hook) is getattr(base, hook):
            slips = difflib.get_close_matches(hook, own, cutoff=_LIKE_A_HOOK)
            for other in (hook.title().replace("_", ""), *others, *slips):
                if callable(getattr(cls, other, None)):
                    raise RunError(f"{cls.__name__}.{other} would never be called. Name it {hook}.")


def whole_number(value: Any, what: str, least: int = 0) -> int:
    is_whole = isinstance(value, numbers.Integral) or (isinstance(value, float) and value.is_integer())
    if not is_whole or value < least:
        raise RunError(f"{what} must be a whole number of at least {least}, and not {shown(value)}.")
    return int(value)


def finite_number(value: Any, what: str) -> float:
    try:
        number = float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        number = float("nan")
    if isinstance(value, str) or not abs(number) < LARGEST_REWARD:
        raise RunError(f"{what} must be a finite number, and not {shown(value)}.")
    return number


def takes_arguments(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return True


class unassignable:
    """A method such as `done`, for which `self.done = True` is a likely slip."""

    def __init__(self, method: Callable[..., Any]) -> None:
        self.method, self.__doc__ = method, method.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self.method.__get__(instance, owner)

    def __set__(self, instance: Any, value: Any) -> None:
        name = self.method.__name__
        raise RunError(f"{type(instance).__name__} assigns to `{name}`, which is a method. Call self.{name}() instead.")
