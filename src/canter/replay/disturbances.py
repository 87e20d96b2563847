"""Keeps code that is no part of a step from running in the middle of its recording: signal handlers and finalisers.

Either would be taken for part of the step, which would then run eagerly. A handler would also see half-done weights,
and its exception could land in PyTorch's or LLVM's bookkeeping, which does not expect one.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from canter.replay.current import current
from canter.replay.safety.origins import Origin, origin_of


class HeldSignals:
    """Signals whose Python handlers have yet to run. A second Ctrl-C does not wait, in case the step never ends."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._waiting: dict[int, FrameType | None] = {}
        self._process: int | None = None

    @contextlib.contextmanager
    def holding(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        try:
            self._process = os.getpid()
            with contextlib.ExitStack() as stack:
                for number in signal.valid_signals() if is_main else ():
                    if callable(handler := signal.getsignal(number)):
                        self._handlers[number] = handler
                        stack.callback(self._give_back, number)
                        with contextlib.suppress(ValueError):  # in a subinterpreter
                            signal.signal(number, self._hold)
                yield
        finally:
            self._process = None
            self.deliver()

    def _give_back(self, number: int) -> None:
        if signal.getsignal(number) == self._hold:
            signal.signal(number, self._handlers[number])

    def _hold(self, number: int, frame: FrameType | None) -> None:
        recording = current.recording
        may_block = recording and recording.finishes_eagerly and frame and origin_of(frame.f_code) is not Origin.TRUSTED
        is_left_over = os.getpid() != self._process  # in a fork, or by an exception as the handlers were given back
        insists = number == signal.SIGINT and number in self._waiting and recording is not None
        if not (may_block or is_left_over or insists):
            self._waiting[number] = frame
            return
        with recording.paused() if recording else contextlib.nullcontext():
            self.deliver()
            self._handlers[number](number, frame)

    def deliver(self) -> None:
        """Runs the handler of each signal that is waiting, even if an earlier one raises."""
        if self._waiting:
            number = next(iter(self._waiting))
            try:
                self._handlers[number](number, self._waiting.pop(number))
            finally:
                self.deliver()


class _Collector:
    """The garbage collector has one switch for the process, so the last thread to finish turns it back on."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._threads: list[int] = []
        self._was_enabled = False

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        with self._lock:
            self._was_enabled = self._was_enabled if self._threads else gc.isenabled()
            self._threads.append(threading.get_ident())
            gc.disable()
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                self._restart()

    def _restart(self) -> None:
        if self._was_enabled and not self._threads:
            gc.enable()

    def forget_other_threads(self) -> None:
        self._lock = threading.RLock()
        if self._threads:
            self._threads = [thread for thread in self._threads if thread == threading.get_ident()]
            self._restart()


garbage_collection = _Collector()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=garbage_collection.forget_other_threads)
