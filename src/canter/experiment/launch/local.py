"""Jobs side by side, in worker processes on this machine."""

import contextlib
import multiprocessing
import os
import sys
from collections.abc import Callable
from typing import Any

from canter.envs.processes import Family
from canter.experiment.errors import RunError, shown, suggestion
from canter.experiment.launch.base import Launcher, Pool, Task
from canter.experiment.launch.cores import available_cores
from canter.experiment.launch.dispatch import Seat, WorkerPool
from canter.experiment.launch.display import Display
from canter.experiment.launch.jobs import Answer
from canter.experiment.launch.messages import Order
from canter.experiment.launch.process import WorkerProcess, can_fork, end_family, wait_for_any
from canter.experiment.values import as_count


class LocalLauncher(Launcher):
    """Runs jobs in worker processes, each of which takes one job after another.

    :param workers: how many at most. By default, as many as the available cores have room for.
    :param start_method: `fork` or `spawn`. By default it forks where that is safe.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        threads: int = 1,
        start_method: str | None = None,
        experiment_runner: Callable[[Any], Any] | None = None,
    ) -> None:
        super().__init__(experiment_runner, threads=threads)
        methods = [method for method in multiprocessing.get_all_start_methods() if method != "forkserver"]
        if start_method is not None and start_method not in methods:
            raise RunError(
                f"Workers cannot be started by {shown(start_method)}. {suggestion(str(start_method), methods)}"
            )
        self.workers = None if workers is None else as_count("workers", workers)
        self.start_method = start_method

    def _pool(self, answer: Answer | None, display: Display) -> Pool:
        return _LocalPool(self, answer, display)


class _LocalPool(WorkerPool):
    def __init__(self, launcher: LocalLauncher, answer: Answer | None, display: Display) -> None:
        super().__init__(launcher.threads, answer, display)
        self._start_method = launcher.start_method
        self._capacity = launcher.workers or max(available_cores() // launcher.threads, 1)

    @property
    def capacity(self) -> int:
        return self._capacity

    def _start(self, stack: contextlib.ExitStack) -> None:
        self._family = Family()
        stack.callback(end_family, self._family)

    def _start_worker(self) -> WorkerProcess:
        return WorkerProcess(self._family, self._start_method or ("fork" if can_fork() else "spawn"))

    def _wait(self, timeout: float) -> None:
        wait_for_any([seat.worker for seat in self._seats], timeout)

    def _complete(self, order: Order, seat: Seat, task: Task) -> Order:
        return order._replace(place=(os.getcwd(), list(sys.path)))
