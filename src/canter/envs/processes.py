"""Child processes that outlast a signal to their group, and never their parent."""

import contextlib
import multiprocessing.process
import multiprocessing.spawn
import multiprocessing.util
import os
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from canter.envs import watchdog

LIVENESS_PERIOD_S = 0.25
_EXIT_S = 3.0
"""From a process's last sign of life to its exit status."""
_NO_STATUS = 255
"""What `multiprocessing` reports for every child of a fork server that has ended, as SIGTERM to the group makes it."""


class WorkerTraceback(Exception):
    """The cause attached to an exception from a worker: which environment raised it, and where."""

    @classmethod
    def of(cls, index: int, trace: str) -> "WorkerTraceback":
        return cls(f"env {index} raised this in its worker process:\n\n{trace}")


class WorkerDiedError(EOFError):
    """A worker process ended without answering."""


def leave_signals_to_parent() -> None:
    """Ctrl-C and a scheduler's SIGTERM reach the whole process group, and the parent decides what they mean."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: None)  # SIG_IGN would be inherited by a simulator that the environment starts
        if hasattr(signal, "siginterrupt"):
            signal.siginterrupt(number, False)  # or native code would see its system calls fail


def wait_until(condition: Callable[[], object], timeout: float) -> bool:
    """In place of `Process.join`, which waits on a pipe that a grandchild can hold open, or the child close."""
    deadline, pause = time.monotonic() + timeout, 0.0005
    while not condition():
        if time.monotonic() >= deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.02))
    return True


class Child:
    """A started `multiprocessing` process that runs environment `index`."""

    def __init__(self, process: Any, index: int) -> None:
        self.process, self.index, self._pid = process, index, process.pid
        self._has_ended = False
        process.terminate = partial(type(process).kill, weakref.proxy(process))  # since it lets SIGTERM pass

    def has_ended(self) -> bool:
        if not self._has_ended:
            code = self.process.exitcode
            may_run = code is None or (code == _NO_STATUS and sys.platform != "win32")
            self._has_ended = not (may_run and watchdog.is_running(self._pid))
        return self._has_ended

    def kill(self) -> None:
        if not self.has_ended():
            watchdog.kill(self._pid)

    def is_reaped(self) -> bool:
        return self.has_ended() and not self.process.is_alive()  # which makes `multiprocessing` let go of its pipes

    def cause_of_death(self) -> str:
        wait_until(self.is_reaped, _EXIT_S)
        code = self.process.exitcode
        cause = f"exit code {code}"
        if not self.has_ended():
            self.kill()
            cause = "it closed its connection, and was killed"
        elif code is None:
            cause = "other code has collected its exit status"
        elif code < 0:
            cause += f", {next((known.name for known in signal.Signals if known == -code), 'a signal')}"
        elif code == _NO_STATUS and type(self.process).__name__ == "ForkServerProcess":
            cause += ", which is also what is reported once SIGTERM has ended the fork server"
        return cause

    def death(self) -> WorkerDiedError:
        cause = self.cause_of_death()
        return WorkerDiedError(
            f"The worker process of env {self.index} died ({cause}). Use DummyVecEnv to debug the environment; "
            "if this happened at start-up, make sure the script has an `if __name__ == '__main__':` guard."
        )


class Family:
    """Children that end together: at `end`, or soon after this process, however that ends."""

    def __init__(self) -> None:
        self.children: list[Child] = []
        self.owner = os.getpid()
        self._watchdog = None
        if not getattr(sys, "frozen", False):  # whose executable would run the application again
            command = [multiprocessing.spawn.get_executable(), "-I", "-S", watchdog.__file__, str(self.owner)]
            quiet = subprocess.DEVNULL
            self._watchdog = subprocess.Popen(command, 0, None, subprocess.PIPE, quiet, quiet, start_new_session=True)
        _families.add(self)

    def adopt(self, process: Any, index: int) -> Child:
        child = Child(process, index)
        self.children = [*(other for other in self.children if not other.is_reaped()), child]
        self.watch(process.pid)
        return child

    def watch(self, pid: int) -> None:
        """Has a process killed if this one dies before `end`. A negative number stands for a process group."""
        if self._watchdog is not None and self._watchdog.stdin is not None:
            with contextlib.suppress(OSError):
                self._watchdog.stdin.write(b"%d\n" % pid)

    def have_ended(self) -> bool:
        return all(child.has_ended() for child in self.children)

    def end(self) -> None:
        """Kills those that are left."""
        for child in self.children:
            child.kill()
        wait_until(lambda: all(child.is_reaped() for child in self.children), _EXIT_S)
        self.children = []
        if self._watchdog is not None:
            with self._watchdog:  # which closes its pipe and waits
                self._watchdog.kill()

    def _disown(self) -> None:
        """In a fork of the parent, which `multiprocessing` would otherwise have join these at its exit."""
        multiprocessing.process._children -= {child.process for child in self.children}  # type: ignore[attr-defined]
        if self._watchdog is not None:
            self._watchdog.returncode = 0  # it is not this process's to wait for


_families: weakref.WeakSet[Family] = weakref.WeakSet()


def _after_fork() -> None:
    for family in _families:
        family._disown()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def at_end(owner: object, stop: Callable[[], object]) -> Any:
    """Calls `stop` once `owner` is collected, or at exit before `multiprocessing` sends SIGTERM and waits for ever."""
    return multiprocessing.util.Finalize(owner, stop, exitpriority=10)
