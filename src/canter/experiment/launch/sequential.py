"""Jobs in turn, in the driver's own process."""

import contextlib
import signal
from typing import Any

from canter.experiment.launch.base import Launcher, Pool, Task, sentence_for, traceback_of
from canter.experiment.launch.display import Display
from canter.experiment.launch.jobs import Answer, Progress


class SequentialLauncher(Launcher):
    """Runs one job after another in this process, where a debugger reaches them and nothing is pickled.

    A crash of the interpreter ends them all. `LocalLauncher(workers=1)` survives one.
    """

    def _pool(self, answer: Answer | None, display: Display) -> Pool:
        return _SequentialPool(self.threads, answer, display)


class _SequentialPool(Pool):
    @property
    def capacity(self) -> int:
        return 1

    def _start(self, stack: contextlib.ExitStack) -> None:
        """There is nothing to start."""

    def _advance(self) -> None:
        task = self._waiting.popleft()
        self._display.begin(task, task.name)
        self._display.refresh()
        try:
            with task.conditions.applied():
                result = task.job.run(task.folder, _DirectLink(self, task))
        except BaseException as error:
            if isinstance(error, KeyboardInterrupt) or (self._had_sigterm and isinstance(error, SystemExit)):
                self.unfinished -= 1
                raise
            self._finish(task, error=sentence_for(error), trace=traceback_of(error))
        else:
            self._finish(task, result)

    def _stop(self, number: signal.Signals) -> None:
        """No job runs outside `next_outcome`."""


class _DirectLink:
    def __init__(self, pool: _SequentialPool, task: Task) -> None:
        self._pool, self._task = pool, task

    def report(self, progress: Progress) -> None:
        self._pool._display.report(self._task, progress)
        self._pool._display.refresh()

    def ask(self, question: Any) -> Any:
        from canter.store.state import global_generators_kept

        with global_generators_kept():  # they are the job's, which an answer from another process cannot draw from
            return self._pool._reply_to(self._task, question)

    def saved(self) -> None:
        """The folder is the driver's own."""
