"""What the calling thread is in the middle of: a recording, a scan, a step with its own noise."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

if TYPE_CHECKING:
    from canter.replay.noise import Noise
    from canter.replay.record import Recording


Result = TypeVar("Result")


class _Current(threading.local):
    recording: Recording | None = None
    noise: Noise | None = None
    scan_depth = 0
    seal: object | None = None
    """The same object for as long as no user code has run."""
    last_with_effects: tuple[object, int] | None = None
    """The seal and the `id` of the program that last changed more than its results."""


current = _Current()


def active_recording() -> Recording | None:
    """The recording that operators are going into. A refused one, finishing eagerly, does not count."""
    recording = current.recording
    return recording if recording is not None and recording.active else None


def is_recording() -> bool:
    """Whether the operators that run now are being recorded.

    The caller may then compute in another way than it does eagerly. So if the recording is refused later on, the step
    starts again, and its first call rounds as the others will.
    """
    if recording := active_recording():
        recording.ahead = True
    return recording is not None


def seal() -> None:
    """Promises that this thread runs no user code from now until `unseal`, so that guards need checking only once.

    The caller must not change what guards watch either, except to the same state before each call of a step. A step
    that runs eagerly, or replays any of the user's code, ends the promise by itself.
    """
    current.seal = object()


def unseal() -> None:
    current.seal = None


def is_sealed() -> bool:
    return current.seal is not None


class OncePerSeal(Generic[Result]):
    """Calls a function whose answer only user code can change: each time, or while sealed, only the first time."""

    def __init__(self) -> None:
        self._seal: object | None = None
        self._result: Result

    def __call__(self, function: Callable[..., Result], *args: Any) -> Result:
        seal = current.seal
        if seal is None or seal is not self._seal:
            self._result, self._seal = function(*args), seal
        return self._result
