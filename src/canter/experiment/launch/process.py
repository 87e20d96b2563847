"""Starting a worker process, and the handle that its parent has on it."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import re
import signal
import socket
import sys
import threading
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from canter.envs.channel import PARENT_ENDS, Channel
from canter.envs.processes import Family, wait_until
from canter.experiment.launch.messages import Failed

_EXIT_S = 3.0
"""For an idle worker to end by itself."""
_MOST_READS = 256
"""In one go, so that a job which prints without end cannot keep its parent from the others."""


def can_fork() -> bool:
    """A fork is ready at once, with no imports to wait for. It inherits no thread, and cannot use the parent's GPU."""
    import torch

    if sys.platform != "linux" or torch.accelerator.is_available() or "jax" in sys.modules:
        return False
    if "ray" in sys.modules and sys.modules["ray"].is_initialized():  # whose threads Python does not know of
        return False
    others = [thread for thread in threading.enumerate() if thread is not threading.main_thread()]
    return all(re.fullmatch(r"canter-\d+", thread.name) for thread in others)  # replay's own expect a fork


class WorkerProcess:
    """Nothing here waits for the worker."""

    def __init__(self, family: Family, start_method: str, scratch: Path | None = None) -> None:
        self.death: Failed | None = None
        (down, far_down), (up, far_up) = socket.socketpair(), socket.socketpair()
        self._down, self._up = Channel(down), Channel(up)
        PARENT_ENDS.update((self._down, self._up))
        context: Any = multiprocessing.get_context(start_method)
        # It is no daemon, since a daemon may have no children.
        process = context.Process(target=_work, args=(far_down, far_up, scratch), name="canter-worker")
        with far_down, far_up, _forking() if start_method == "fork" else _spawning(), _signals_blocked():
            process.start()
            self._child = family.adopt(process, 0)

    def post(self, message: bytes) -> None:
        self._down.post(0, message)

    def collect(self) -> list[bytes]:
        """The messages that have come. After the last, `death` is set."""
        has_ended = self._child.has_ended()  # the end of the stream may never come, if the job has forked
        while not (self._down.is_flushed or self._down.has_ended) and self._down.exchange(0):
            pass
        for _ in range(_MOST_READS):
            if self._up.has_ended or not self._up.exchange(0):
                if self.death is None and (has_ended or self._up.has_ended):
                    self.death = self._cause_of_death()
                break
        return [message for _, message in iter(self._up.take, None)]

    def _cause_of_death(self) -> Failed:
        cause = self._child.cause_of_death()
        if sys.platform != "win32" and self._child.process.exitcode == -signal.SIGKILL:
            return Failed(f"Its process was killed ({cause}), as happens when memory runs out.", is_cut_short=True)
        return Failed(f"Its process died ({cause}).")

    def dismiss(self, *, is_idle: bool) -> None:
        self._down.close()
        self._up.close()
        if not is_idle:
            self._child.kill()


def wait_for_any(workers: Collection[WorkerProcess], timeout: float) -> None:
    """Until one has written, or there is reason to write more to one."""
    if any(not worker._down.is_flushed for worker in workers):
        timeout = min(timeout, 0.001)
    multiprocessing.connection.wait([worker._up.socket for worker in workers], timeout)


def end_family(family: Family) -> None:
    """Its workers have been dismissed."""
    try:
        wait_until(family.have_ended, _EXIT_S)
    finally:
        family.end()


@contextlib.contextmanager
def _signals_blocked() -> Iterator[None]:
    """The worker inherits this, and lifts it when it has handlers of its own."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGINT, signal.SIGTERM))
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextlib.contextmanager
def _forking() -> Iterator[None]:
    import canter.experiment.launch.serving  # noqa: F401  (once, and not in every fork)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)  # they are BLAS's and replay's
        yield


@contextlib.contextmanager
def _spawning() -> Iterator[None]:
    """Hides the script from `multiprocessing`, which would have the worker run it again."""
    if sys.platform != "win32":
        from multiprocessing import resource_tracker

        resource_tracker.ensure_running()  # it would unblock the signals, if it started along with the worker
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script


def _work(down: socket.socket, up: socket.socket, scratch: Path | None) -> None:
    gc.freeze()  # garbage that a fork inherits is the parent's to close or delete
    script = sys.modules["__main__"]  # nor may the job's own children run it
    script.__spec__ = None
    vars(script).pop("__file__", None)
    if (server := sys.modules.get("multiprocessing.forkserver")) is not None:
        server._forkserver.__init__()  # the parent's is no child of this process

    from canter.experiment.launch.serving import serve

    serve(down, up, scratch)
