"""The fault that a user can put right, for every layer to raise."""

import reprlib
from typing import Any


class RunError(ValueError):
    """A run cannot be made or opened as asked. The message is all that the user needs to see."""

    path: tuple[Any, ...] = ()
    """The keys that lead to the value at fault, from which its line in a file is found."""


def shown(value: Any) -> str:
    """`repr`, kept short: a few lines of YAML can stand for a billion values."""
    brief = reprlib.Repr()
    brief.maxstring, brief.maxlevel = 80, 2
    return brief.repr(value)
