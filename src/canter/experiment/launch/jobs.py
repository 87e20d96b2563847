"""What a launcher and the jobs that it runs know of each other."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol


class Progress(NamedTuple):
    step: int
    total: int
    score: float | None = None
    """The latest mean return, if there is one."""


class Link(Protocol):
    """A running job's line to the driver, which is the process that launched it."""

    def report(self, progress: Progress) -> None:
        """Tells how far the job has got. It is cheap and does not wait, and reports that crowd may be dropped."""

    def ask(self, question: Any) -> Any:
        """Waits for what the driver's `answer` makes of `question`."""

    def saved(self) -> None:
        """Says that the job could go on from its folder as that is now. A remote folder is copied to the driver."""


class Job(Protocol):
    """A piece of work with a folder of its own. It is sent to its worker with cloudpickle, and so is its result."""

    @property
    def name(self) -> str: ...

    @property
    def folder(self) -> Path | None:
        """Where its files belong on the driver, or None if it keeps none."""

    def run(self, folder: Path | None, link: Link) -> Any:
        """Does what is still missing in `folder`, which on another machine is a copy, and returns the result."""


@dataclass(frozen=True)
class Outcome:
    job: Job
    result: Any = None
    error: str | None = None
    """One sentence on why the job failed, or None if it did not."""
    traceback: str | None = None


Answer = Callable[[Job, Any], Any]
"""Answers a job's question. It runs in the driver, on the thread that is waiting for outcomes."""
