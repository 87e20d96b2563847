"""The parent's handle on environments in processes of their own."""

import math
import multiprocessing
import multiprocessing.connection
import os
import pickle
import socket
import time
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import gymnasium as gym

from canter.envs.channel import PARENT_ENDS, Channel
from canter.envs.host import CloudpickleWrapper, Recipe, encode, serve
from canter.envs.processes import LIVENESS_PERIOD_S, Child, Family, WorkerDiedError, WorkerTraceback, at_end, wait_until

__all__ = ["CloudpickleWrapper", "Crew", "Worker", "WorkerDiedError", "WorkerTraceback", "answered", "results"]


class Worker:
    """A reply has the number of its command, so one that an error or Ctrl-C abandoned is not taken for another."""

    def __init__(self, child: Child, channel: Channel) -> None:
        self.child, self.channel = child, channel
        self.has_died = False
        self._number = 0
        self._reply: tuple[int, bytes] = 0, b""

    @property
    def process(self) -> Any:
        return self.child.process

    def post(self, command: str, *arguments: Any) -> bool:
        """Starts a command without waiting. False if part of it has still to be written."""
        request = encode((command, arguments))
        self._number += 1
        return self.channel.post(self._number, request)

    def send(self, command: str, *arguments: Any) -> None:
        """Starts a command. If the worker is dead, `receive` will say so."""
        if not self.post(command, *arguments):
            while not self.channel.is_flushed and not self.has_died:
                self._exchange(LIVENESS_PERIOD_S)

    def wait(self, timeout: float) -> bool:
        """Whether `receive` has no more waiting to do. False after `timeout` seconds of silence."""
        while self._reply[0] != self._number:
            if (message := self.channel.take()) is not None:
                self._reply = message
            elif self.has_died:
                break
            elif not self._exchange(timeout):
                return False
        return True

    def receive(self) -> Any:
        """The result of the last command. If it raised, the same exception is raised here."""
        while self._reply[0] != self._number and not self.wait(LIVENESS_PERIOD_S):
            pass
        if self._reply[0] != self._number:
            raise self.child.death()
        result, failure = pickle.loads(self._reply[1])
        if failure is not None:
            raise failure.rebuild() from WorkerTraceback.of(self.child.index, failure.trace)
        return result

    @property
    def has_replied(self) -> bool:
        return self._reply[0] == self._number

    def ask(self, command: str, *arguments: Any) -> Any:
        self.send(command, *arguments)
        return self.receive()

    def _exchange(self, timeout: float) -> bool:
        if not self.channel.has_ended:
            if self.channel.exchange(timeout):
                return True
            # The end of the stream is not sign enough: a process that the environment forked may hold it open.
            if not self.child.has_ended():
                return False
            if self.channel.exchange(0):
                return True
        self.has_died = True
        return True


def results(workers: Collection[Any]) -> list[Any]:
    """What each worker's last command gave. A failure is raised even while an earlier worker is still busy."""
    for worker in workers:
        while not worker.wait(LIVENESS_PERIOD_S):
            for other in workers:
                if other.wait(0):
                    other.receive()
    return [worker.receive() for worker in workers]


def answered(workers: Collection[Any], enough: int, timeout: float | None) -> list[Any]:
    """Those that `receive` need not wait for: as soon as there are `enough`, or after `timeout` as soon as any."""
    deadline = math.inf if timeout is None else time.monotonic() + timeout
    while True:
        ready = [worker for worker in workers if worker.wait(0)]
        left = deadline - time.monotonic()
        if len(ready) >= enough or (ready and left <= 0):
            return ready
        busy = [worker.channel.socket for worker in workers if worker not in ready]
        multiprocessing.connection.wait(busy, left if 0 < left < LIVENESS_PERIOD_S else LIVENESS_PERIOD_S)


class Crew:
    """Starts workers, and stops them at `close`, when it is collected, or at exit.

    :param timeout: how many seconds they get to close their environments.
    """

    def __init__(self, start_method: str | None, timeout: float) -> None:
        default = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        self._context: Any = multiprocessing.get_context(start_method or default)
        self._timeout, self._family = timeout, Family()
        self._workers: list[Worker] = []
        self._finalizer = at_end(self, partial(_stop_unasked, self._workers, self._family, timeout))

    def start(self, index: int, make_env: Callable[[], gym.Env]) -> Worker:
        near, far = socket.socketpair()
        PARENT_ENDS.add(channel := Channel(near))
        try:
            with far:
                arguments = index, far, Recipe(make_env)
                process = self._context.Process(target=serve, args=arguments, name=f"canter-env-{index}", daemon=True)
                process.start()
            self._workers.append(worker := Worker(self._family.adopt(process, index), channel))
        except BaseException:
            channel.close()
            raise
        return worker

    def dismiss(self, worker: Worker) -> None:
        """Kills one worker, if it is not dead already."""
        worker.child.kill()
        worker.channel.close()
        if worker in self._workers:
            self._workers.remove(worker)

    def require_owner(self, name: str) -> None:
        if os.getpid() != self._family.owner:
            raise RuntimeError(
                f"The workers of this {name} belong to the process that made it, and a fork does not copy them. "
                "Make a new one in this process."
            )

    def close(self, *, quietly: bool = False) -> None:
        """Once all workers have gone, raises the first exception that came from closing an environment."""
        if os.getpid() == self._family.owner:
            closed = _stop(self._workers, self._family, self._timeout)
            self._finalizer.cancel()
            for worker in () if quietly else closed:
                worker.receive()


def _stop(workers: list[Worker], family: Family, timeout: float) -> list[Worker]:
    """Asks workers to close their environments, and kills any that are left after `timeout`. Gives those that did."""
    deadline, asked = time.monotonic() + timeout, list(workers)
    try:
        for worker in asked:
            worker.post("close")
        wait_until(lambda: sum(not worker.wait(0) for worker in asked) == 0, timeout)
        wait_until(family.have_ended, deadline - time.monotonic())
    finally:
        workers.clear()
        for worker in asked:
            worker.channel.close()
        family.end()
    return [worker for worker in asked if worker.has_replied]


def _stop_unasked(workers: list[Worker], family: Family, timeout: float) -> None:
    for worker in _stop(workers, family, timeout):
        try:
            worker.receive()
        except Exception as error:
            warnings.warn(f"Closing an environment failed: {error.__cause__}", RuntimeWarning, stacklevel=1)
