"""Putting off SIGTERM and Ctrl-C until a run can be saved."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any


class DeferredSignals:
    """Notes a signal, and acts on it at `deliver`. A second one is acted on at once.

    :param on_signal: told of the first, inside the handler. Returns whether that can wait.
    """

    def __init__(self, on_signal: Callable[[], bool]) -> None:
        self.pending: int | None = None
        self._on_signal = on_signal
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "DeferredSignals":
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            for number in (signal.SIGINT, signal.SIGTERM):
                if signal.getsignal(number) not in (None, signal.SIG_IGN):
                    self._previous[number] = signal.signal(number, self._handle)
        return self

    def __exit__(self, error_type: type | None, *error: object) -> None:
        for number, handler in self._previous.items():
            if signal.getsignal(number) == self._handle:  # unless a callback has set its own since
                signal.signal(number, handler)
        if error_type is None:
            self.deliver()

    def _handle(self, number: int, frame: FrameType | None) -> None:
        is_first, self.pending = self.pending is None, number
        if not (is_first and self._on_signal()):
            self.deliver(frame)

    def deliver(self, frame: FrameType | None = None) -> None:
        """Does what the signal would have done. In place of dying on the spot, that is an exit with the same status."""
        number, self.pending = self.pending, None
        if number is None:
            return
        if not callable(handler := self._previous[number]):
            raise SystemExit(128 + number)
        handler(number, frame)
