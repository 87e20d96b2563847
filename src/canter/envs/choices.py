"""Checks of the options that choose between one library's way and another's."""

import numbers
from typing import Any, get_args

import numpy as np


def check_choice(name: str, value: Any, literal: Any) -> None:
    """Raises unless `value` is one of those of the `Literal` type."""
    if not isinstance(value, str) or value not in get_args(literal):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, get_args(literal)))}, not {value!r}.")


def check_switch(name: str, value: Any) -> None:
    """Text such as "false" would pass for true."""
    if not isinstance(value, int | np.bool_) or value not in (0, 1):
        raise ValueError(f"{name} must be True or False, not {value!r}.")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)
