"""What all launchers do alike: queue jobs, show their progress, and hand back their outcomes."""

import contextlib
import logging
import signal
import threading
import traceback
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import TYPE_CHECKING, Any

from canter.experiment.errors import RunError, described
from canter.experiment.launch.display import Display
from canter.experiment.launch.jobs import Answer, Job, Link, Outcome
from canter.experiment.text import counted
from canter.experiment.values import as_count

if TYPE_CHECKING:
    from canter.experiment.launch.conditions import Conditions

_MOST_THREADS = 1024


@dataclass(eq=False)
class Task:
    """One submission of a job."""

    job: Job
    name: str
    folder: Path | None
    conditions: "Conditions"
    restarts: int = 0
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """What to let go of when it ends."""
    outcome: Outcome | None = None


def sentence_for(error: BaseException) -> str:
    """Why a job failed."""
    if isinstance(error, RunError):
        return str(error)
    if isinstance(error, SystemExit):
        return f"It called sys.exit({'' if error.code is None else repr(error.code)})."
    kind, text = type(error).__name__, " ".join(described(error).split())
    return f"{kind}." if text == kind else f"{kind}: {text}."


def traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error))


class Pool(ABC):
    """An open launcher. Jobs are started and served during `next_outcome`, and stopped when the `with` block ends."""

    def __init__(self, threads: int, answer: Answer | None, display: Display) -> None:
        self.unfinished = 0
        """How many jobs `next_outcome` has yet to return."""
        self._threads, self._answer, self._display = threads, answer, display
        self._waiting: deque[Task] = deque()
        self._outcomes: deque[Outcome] = deque()
        self._is_open = self._had_sigterm = False

    @property
    @abstractmethod
    def capacity(self) -> int:
        """How many jobs can run at once."""

    def submit(self, job: Job) -> None:
        self._enqueue(job)

    def next_outcome(self) -> Outcome:
        """Waits for a job to end, whichever does so first."""
        if not (self._is_open and self.unfinished):
            raise RuntimeError("There is no outcome to wait for. Submit a job first, inside `with launcher.open()`.")
        while not self._outcomes:
            self._advance()
        self.unfinished -= 1
        return self._outcomes.popleft()

    def note(self, line: str) -> None:
        """Shows a line of plain text above the progress display."""
        self._display.note(line)

    def set_heading(self, heading: str) -> None:
        """Shows this text in place of the count of finished jobs."""
        self._display.heading = heading

    def __enter__(self) -> "Pool":
        with contextlib.ExitStack() as stack:
            self._catch_sigterm(stack)
            stack.callback(self._display.close)
            self._start(stack)
            self._stack, self._is_open = stack.pop_all(), True
        return self

    def __exit__(self, kind: Any, error: BaseException | None, trace: Any) -> None:
        self._is_open = False
        with self._stack:
            self._stop(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM)

    @abstractmethod
    def _start(self, stack: contextlib.ExitStack) -> None:
        """Gets ready for jobs, and leaves on the stack what undoes that."""

    @abstractmethod
    def _advance(self) -> None:
        """Does some of the work that leads to an outcome."""

    @abstractmethod
    def _stop(self, number: signal.Signals) -> None:
        """Sends running jobs this signal, and waits for them."""

    def _enqueue(self, job: Job) -> Task:
        from canter.experiment.launch.conditions import Conditions  # with PyTorch

        if not self._is_open:
            raise RuntimeError("This pool is not open. Use it inside `with launcher.open() as pool`.")
        if missing := [name for name in ("name", "folder", "run") if not hasattr(job, name)]:
            raise TypeError(
                f"A job has `name`, `folder` and `run`, and this {type(job).__name__} lacks `{missing[0]}`."
            )
        folder = None if job.folder is None else Path(job.folder)
        self._waiting.append(task := Task(job, str(job.name), folder, Conditions.for_new_job(self._threads)))
        self.unfinished += 1
        self._display.expect_one()
        return task

    def _finish(self, task: Task, result: Any = None, error: str | None = None, trace: str | None = None) -> None:
        task.held.close()
        task.outcome = Outcome(task.job, result, error, trace)
        self._outcomes.append(task.outcome)
        self._display.end(task, None if error is None else f"{task.name} failed. {error}")

    def _reply_to(self, task: Task, question: Any) -> Any:
        if self._answer is None:
            raise RunError("The job asked a question, and the launcher was given no `answer`.")
        return self._answer(task.job, question)

    def _catch_sigterm(self, stack: contextlib.ExitStack) -> None:
        """By default it would end this process on the spot, before any job had saved."""
        previous = signal.getsignal(signal.SIGTERM)
        if threading.current_thread() is not threading.main_thread() or previous in (None, signal.SIG_IGN):
            return

        def handle(number: int, frame: FrameType | None) -> None:
            self._had_sigterm = True
            if not callable(previous):
                raise SystemExit(128 + number)
            previous(number, frame)

        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, handle))


class Launcher(ABC):
    """Runs jobs, to the same bits as any other launcher on such a machine.

    :param experiment_runner: what `launch` calls with each experiment, in place of running it as a job.
    :param threads: how many threads PyTorch and NumPy's BLAS have in each job. The last bits can depend on it.
    """

    def __init__(self, experiment_runner: Callable[[Any], Any] | None = None, *, threads: int = 1) -> None:
        if not (experiment_runner is None or callable(experiment_runner)):
            raise TypeError(f"experiment_runner must be a function, not {type(experiment_runner).__name__}.")
        self.experiment_runner = experiment_runner
        self.threads = as_count("threads", threads, most=_MOST_THREADS)

    @abstractmethod
    def _pool(self, answer: Answer | None, display: Display) -> Pool: ...

    def open(self, answer: Answer | None = None, show_progress: bool = True, *, total: int | None = None) -> Pool:
        """A pool for a `with` block, which takes jobs as others end. `total` is how many the display expects."""
        return self._pool(answer, Display(show_progress, total))

    def run(self, jobs: Iterable[Job], *, answer: Answer | None = None, show_progress: bool = True) -> list[Outcome]:
        """Runs every job, whatever becomes of the others, and returns their outcomes in the same order."""
        if not (jobs := list(jobs)):
            return []
        with self.open(answer, show_progress) as pool:
            tasks = [pool._enqueue(job) for job in jobs]
            while pool.unfinished:
                pool.next_outcome()
        return [task.outcome for task in tasks if task.outcome is not None]

    def launch(self, experiments: Iterable[Any], *, show_progress: bool = True) -> list[Any]:
        """The results of the experiments that succeed. If none does, that is a `RuntimeError`."""
        runner = self.experiment_runner
        jobs = [each.as_job() if runner is None else _Call(runner, each) for each in experiments]
        outcomes = self.run(jobs, show_progress=show_progress)
        failed = [outcome for outcome in outcomes if outcome.error is not None]
        if failed and len(failed) == len(outcomes):
            first = failed[0]
            raise RuntimeError(
                f"All experiments failed ({counted(len(failed), 'run')}). {first.job.name}: {first.error}"
            ) from (JobTraceback(f"\n\n{first.traceback}") if first.traceback else None)
        for outcome in failed:
            _log_failure(outcome)
        return [outcome.result for outcome in outcomes if outcome.error is None]


class JobTraceback(Exception):
    """Where a job failed, as the cause of an exception in the driver."""


def _log_failure(outcome: Outcome) -> None:
    logging.getLogger("canter").error("%s failed. %s\n%s", outcome.job.name, outcome.error, outcome.traceback or "")


@dataclass(frozen=True)
class _Call:
    """It has no folder that the launcher knows of, so its files stay where it ran."""

    runner: Callable[[Any], Any]
    experiment: Any
    folder: None = None

    @property
    def name(self) -> str:
        return str(getattr(self.experiment, "name", "experiment"))

    def run(self, folder: Path | None, link: Link) -> Any:
        return self.runner(self.experiment)
