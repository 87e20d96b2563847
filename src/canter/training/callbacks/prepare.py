"""Turns what `learn(callback=...)` was given into what the training loop calls."""

from collections.abc import Sequence
from typing import Any

from canter.data.collector import StepLocals, Variables
from canter.training.callbacks.base import BaseCallback, CallbackList, StepFunction, coerce_callback, reads_locals
from canter.training.callbacks.progress import ProgressBarCallback

MaybeCallback = BaseCallback | StepFunction | Sequence[Any] | None


def as_callback(callback: MaybeCallback, progress_bar: bool = False) -> BaseCallback | None:
    """One `BaseCallback` that runs `callback` and the progress bar, or `None` if there is nothing to run.

    `callback` may be `None`, a function of `(locals, globals)`, anything that behaves as a callback, or a list of them.
    """
    members = [] if callback is None else [coerce_callback(callback)]
    if progress_bar and not any(map(_shows_progress, members)):
        members.append(ProgressBarCallback())
    if not members:
        return None
    if len(members) == 1 and isinstance(members[0], BaseCallback):
        return members[0]
    return CallbackList(members)


def _shows_progress(callback: Any) -> bool:
    if isinstance(callback, CallbackList):
        return any(map(_shows_progress, callback.callbacks))
    return isinstance(callback, ProgressBarCallback)


def is_silent(callback: Any) -> bool:
    """Whether it is the empty list that stands for no callback."""
    return type(callback) is CallbackList and not callback.callbacks


def lasting_locals(callback: Any) -> Variables | None:
    """The variables that a callback sees behind each step's own; None if it never looks at any."""
    if not reads_locals(callback):
        return None
    shown = getattr(callback, "locals", {})
    return shown.lasting if isinstance(shown, StepLocals) else dict(shown)
