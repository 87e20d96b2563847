"""A worker's line to its driver."""

import contextlib
import io
import itertools
import os
import pickle
import queue
import signal
import socket
import sys
import threading
from typing import Any

from canter.envs.channel import Channel
from canter.envs.host import encode
from canter.experiment.launch.messages import Message, Order, Printed, Reply, Request, Stop
from canter.experiment.launch.parcels import unpack

SIGNALS = (signal.SIGINT, signal.SIGTERM)
_SIGNAL_DELAY = 0.2
"""Seconds. Ctrl-C or a scheduler may signal the worker as well as the driver, and a job takes a second signal to mean
that it must stop without saving. So the driver's word becomes a signal only if none has come by then."""
_WAKE = 0.25
"""Seconds. On Windows, no signal ends a wait."""


class Line:
    """Any thread may send. A thread of its own listens, so that a busy job can be told to stop."""

    def __init__(self, down: socket.socket, up: socket.socket) -> None:
        down.set_inheritable(False)
        up.set_inheritable(False)
        self._down, self._up, self._pid = Channel(down), Channel(up), os.getpid()
        self._sending, self._asking, self._numbers = threading.RLock(), threading.RLock(), itertools.count()
        self._orders: queue.SimpleQueue[Order | None] = queue.SimpleQueue()
        self._replies: queue.SimpleQueue[Reply] = queue.SimpleQueue()
        self._signals, self._signal_writer = socket.socketpair()
        self._signals.setblocking(False)
        self._signal_writer.setblocking(False)
        # It tells of a signal whichever handler the job has set.
        signal.set_wakeup_fd(self._signal_writer.fileno(), warn_on_full_buffer=False)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))
        threading.Thread(target=self._listen, name="canter-line", daemon=True).start()

    @property
    def is_mine(self) -> bool:
        """It is not in a process that the job has forked."""
        return os.getpid() == self._pid

    def next_order(self) -> Order | None:
        """None once the driver has hung up."""
        order = self._orders.get()
        return None if self._down.has_ended else order

    def send(self, message: Message) -> None:
        """Returns once it is written, so that it outlasts a crash."""
        if self.is_mine:
            with self._sending:
                self._up.post(0, pickle.dumps(message))
                while not (self._up.is_flushed or self._up.has_ended):
                    self._up.exchange(_WAKE)

    def offer(self, message: Message) -> None:
        """Drops the message if the driver is behind with its reading."""
        if self.is_mine and self._sending.acquire(blocking=False):
            try:
                if not self._up.is_flushed:
                    self._up.exchange(0)
                if self._up.is_flushed:
                    self._up.post(0, pickle.dumps(message))
            finally:
                self._sending.release()

    def request(self, kind: str, value: Any = None) -> Any:
        """The driver's answer. What it raises there is raised here."""
        if not self.is_mine:
            raise RuntimeError("A job's link works only in the job's own process.")
        with self._asking:
            self.send(Request(number := next(self._numbers), kind, encode(value)))
            reply = None
            while reply is None or reply.number != number:  # or it is for a request that a signal cut short
                if self._down.has_ended:
                    raise ConnectionError("The driver has gone.")
                with contextlib.suppress(queue.Empty):
                    reply = self._replies.get(timeout=_WAKE)
        result, failure = unpack(reply.parcel)
        if failure is not None:
            raise failure.rebuild() from RuntimeError(f"The driver raised this:\n\n{failure.trace}")
        return result

    def signal_received(self) -> signal.Signals | None:
        """The first SIGINT or SIGTERM since `forget_signals`."""
        try:
            numbers = self._signals.recv(1 << 16, socket.MSG_PEEK)
        except OSError:
            return None
        return next((signal.Signals(number) for number in numbers if number in SIGNALS), None)

    def forget_signals(self) -> None:
        with contextlib.suppress(OSError):
            self._signals.recv(1 << 16)

    def _listen(self) -> None:
        is_stopping = False
        while not self._down.has_ended:
            if (taken := self._down.take()) is None:
                self._down.exchange(None)
            elif isinstance(message := pickle.loads(taken[1]), Order):
                self._orders.put(message)
            elif isinstance(message, Stop):
                is_stopping = True
                self._signal_soon(message.signal)
            else:
                self._replies.put(message)
        self._orders.put(None)
        if not is_stopping:
            self._signal_soon(signal.SIGTERM)

    def _signal_soon(self, number: int) -> None:
        timer = threading.Timer(_SIGNAL_DELAY, self._signal, [number])
        timer.daemon = True
        timer.start()

    def _signal(self, number: int) -> None:
        if self.signal_received() is not None:
            return
        if hasattr(signal, "pthread_kill"):
            signal.pthread_kill(threading.main_thread().ident or 0, number)  # which also ends a sleep there
        else:
            signal.raise_signal(number)


class Forwarded(io.TextIOBase):
    """A standard stream whose lines the driver prints, where they cannot tear the display or each other."""

    encoding, errors = "utf-8", "backslashreplace"

    def __init__(self, name: str, line: Line) -> None:
        self._name, self._line, self._rest = name, line, ""
        self._real = getattr(sys, f"__{name}__")

    @property
    def buffer(self) -> Any:
        return self._real.buffer

    def fileno(self) -> int:
        return self._real.fileno()

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """The next job needs it."""

    def write(self, text: str) -> int:
        if not isinstance(text, str):
            raise TypeError(f"write() argument must be str, not {type(text).__name__}")
        if not self._line.is_mine:
            return self._real.write(text)
        lines, end, rest = (self._rest + text).rpartition("\n")
        self._rest = rest[rest.rfind("\r", 0, -1) + 1 :]  # of a bar that redraws itself, only the latest state
        if end:
            self._line.send(Printed(self._name, lines + end))
        return len(text)

    def flush(self) -> None:
        if not self._line.is_mine:
            self._real.flush()

    def end_line(self) -> None:
        if self._rest:
            self.write("\n")
