"""Hyperparameters on their way from a model's attributes into a program, as inputs and never as constants."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from canter.ops.schedules import value_at

Hyper = SimpleNamespace
"""The hyperparameters of one update, by name. Numbers are 0-d tensors; switches and None stay as they are."""


def check_count(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}.")
    return int(value)


def check_interval(name: str, value: Any) -> int:
    """A count of steps, which people write as 1e4."""
    return check_count(name, int(value) if isinstance(value, float) and value.is_integer() else value)


def present_value(name: str, value: Any, progress_remaining: float) -> Any:
    """A coefficient as a float, or as it is if it is None or a switch."""
    if type(value) is float or value is None or isinstance(value, bool | np.bool_):
        return value
    if callable(value):
        return value_at(value, progress_remaining)
    try:
        return float(value)
    except (TypeError, ValueError):
        raise TypeError(f"{name} must be a number or a function of the progress remaining, not {value!r}.") from None


def discount_value(name: str, value: Any, progress_remaining: float) -> float:
    """`present_value` of an option that cannot be left out."""
    if value is None:
        raise TypeError(f"{name} must be a number or a function of the progress remaining, not None.")
    return present_value(name, value, progress_remaining)


@dataclass(unsafe_hash=True, slots=True)  # it never changes, but a frozen one takes several times as long to make
class HyperLayout:
    """Which hyperparameters are a program's inputs, and the values of those that are its constants."""

    names: tuple[str, ...]
    fixed: tuple[tuple[str, Any], ...]

    @classmethod
    def of(cls, hyper: dict[str, Any]) -> "HyperLayout":
        names = tuple([name for name, value in hyper.items() if type(value) is float])
        return cls(names, tuple([item for item in hyper.items() if item[0] not in names]))

    def unpack(self, values: Tensor, more: tuple[tuple[str, Any], ...] = ()) -> Hyper:
        return Hyper(**dict(self.fixed + more), **dict(zip(self.names, values.unbind())))
