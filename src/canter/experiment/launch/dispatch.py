"""The driver's side of workers, wherever they are: starting them, giving them jobs, and hearing what they say."""

import contextlib
import math
import pickle
import signal
import time
import warnings
from abc import abstractmethod
from dataclasses import dataclass, field
from typing import Any, Protocol

from canter.experiment.errors import RunError, described
from canter.experiment.launch.base import Pool, Task, sentence_for, traceback_of
from canter.experiment.launch.display import Display, write_to
from canter.experiment.launch.jobs import Answer, Progress
from canter.experiment.launch.messages import (
    Done,
    Failed,
    Message,
    Order,
    Printed,
    Ready,
    Reply,
    Request,
    Stop,
    Warned,
)
from canter.experiment.text import counted
from canter.version import __version__

STOP_SECONDS = 30.0
"""How long stopped jobs may take to save. It counts from the latest piece of a folder that one has sent."""
IDLE_SECONDS = 10.0
"""After this long with no job, a worker gives back its memory and its place."""
_TURN_SECONDS = 0.1
_FALSE_STARTS = 3


class Worker(Protocol):
    death: Failed | None

    def post(self, message: bytes) -> None: ...

    def collect(self) -> list[bytes]: ...

    def dismiss(self, *, is_idle: bool) -> None: ...


@dataclass(eq=False)
class Seat:
    """A worker, and what it is doing."""

    worker: Any
    is_ready: bool = False
    task: Task | None = None
    idle_since: float = field(default_factory=time.monotonic)


class WorkerPool(Pool):
    def __init__(self, threads: int, answer: Answer | None, display: Display) -> None:
        super().__init__(threads, answer, display)
        self._seats: list[Seat] = []
        self._false_starts: list[Failed] = []
        """Of the workers since the last that got ready."""
        self._warned: set[str] = set()
        self._is_stopping, self._deadline = False, math.inf

    @abstractmethod
    def _start_worker(self) -> Worker: ...

    @abstractmethod
    def _wait(self, timeout: float) -> None:
        """Sends what has been posted, and waits until a worker has something to collect."""

    @abstractmethod
    def _complete(self, order: Order, seat: Seat, task: Task) -> Order:
        """Adds what a worker of this kind needs."""

    def _advance(self) -> None:
        from canter.training.resume.signals import DeferredSignals

        def wind_down() -> bool:
            self._is_stopping = True
            return True

        self._is_stopping = False  # the last signal was caught, and the jobs are to go on
        with DeferredSignals(wind_down):  # a message that was half dealt with would leave its job waiting
            self._hand_out()
            self._display.refresh()
            if not self._outcomes:
                self._listen()
                if not self._is_stopping:
                    self._hand_out()
                    self._wait(0)

    def _stop(self, number: signal.Signals) -> None:
        self._is_stopping, self._deadline = True, time.monotonic() + STOP_SECONDS
        try:
            if busy := self._busy():
                self.note(f"Stopping {counted(len(busy), 'job')} at the next checkpoint. Ctrl-C again stops at once.")
            for seat in busy:
                seat.worker.post(pickle.dumps(Stop(number)))
            while self._busy() and time.monotonic() < self._deadline:
                self._listen()
                self._display.refresh()
        finally:
            tasks = [*self._waiting, *(seat.task for seat in self._seats if seat.task is not None)]
            for seat in list(self._seats):
                self._dismiss(seat)
            for task in tasks:
                task.held.close()

    def _busy(self) -> list[Seat]:
        return [seat for seat in self._seats if seat.task is not None]

    def _hand_out(self) -> None:
        for seat in list(self._seats):
            while seat.is_ready and seat.task is None and (task := self._next_task()) is not None:
                self._assign(seat, task)
            if seat.task is None and not self._waiting and time.monotonic() > seat.idle_since + IDLE_SECONDS:
                self._dismiss(seat)
        wanted = min(len(self._busy()) + len(self._waiting), self.capacity)
        while len(self._seats) < wanted and len(self._false_starts) < _FALSE_STARTS:
            try:
                self._seats.append(Seat(self._start_worker()))
            except OSError as error:
                self._false_starts.append(Failed(sentence_for(error), traceback_of(error)))
        if self._waiting and not self._seats:
            self._fail_waiting(
                f"No worker could be started. {self._false_starts[-1].error}", self._false_starts[-1].trace
            )
            self._false_starts.clear()

    def _fail_waiting(self, error: str, trace: str | None = None) -> None:
        while self._waiting:
            self._finish(self._waiting.popleft(), error=error, trace=trace)

    def _next_task(self) -> Task | None:
        """Jobs with one folder take turns, as they do under the sequential launcher."""
        if not self._waiting:
            return None
        in_use = {seat.task.folder.resolve() for seat in self._seats if seat.task and seat.task.folder}
        task = next((each for each in self._waiting if not (each.folder and each.folder.resolve() in in_use)), None)
        if task is not None:
            self._waiting.remove(task)
        return task

    def _assign(self, seat: Seat, task: Task) -> None:
        from canter.experiment.launch.parcels import pack_registry

        try:
            folder = None if task.folder is None else str(task.folder)
            order = self._complete(Order(_packed(task), pack_registry(), task.conditions, folder), seat, task)
        except (RunError, OSError) as error:
            self._finish(task, error=sentence_for(error), trace=traceback_of(error))
            return
        seat.task = task
        seat.worker.post(pickle.dumps(order))
        self._display.begin(task, task.name)

    def _listen(self) -> None:
        self._wait(_TURN_SECONDS)
        for seat in list(self._seats):
            for message in seat.worker.collect():
                self._hear(seat, pickle.loads(message))
            if (death := seat.worker.death) is not None:
                if not seat.is_ready:
                    self._false_starts.append(death)
                self._dismiss(seat)
                if seat.task is not None:
                    self._end(seat, seat.task, death)

    def _hear(self, seat: Seat, message: Message) -> None:
        if isinstance(message, Ready):
            seat.is_ready = message.version == __version__
            if seat.is_ready:
                self._false_starts.clear()
            else:
                seat.worker.death = Failed(f"It has canter {message.version}, and the driver has {__version__}.")
        elif isinstance(message, Printed):
            write_to(message.stream, message.text)
        elif isinstance(message, Warned):
            self._show_warning(message)
        elif seat.task is None:
            return  # from a thread that a job has left running
        elif isinstance(message, Progress):
            self._display.report(seat.task, message)
        elif isinstance(message, Request):
            seat.worker.post(pickle.dumps(Reply(message.number, self._served(seat.task, message))))
        else:
            self._end(seat, seat.task, message)

    def _show_warning(self, warning: Warned) -> None:
        """The worker has applied the filters."""
        from canter.experiment.launch.conditions import warning_class

        if warning.text not in self._warned:
            self._warned.add(warning.text)
            category = warning_class(warning.category) or UserWarning
            warnings.showwarning(category(warning.text), category, warning.file, warning.line)

    def _served(self, task: Task, request: Request) -> bytes:
        from canter.envs.host import Failure
        from canter.experiment.launch.parcels import pack

        try:
            return pack((self._serve(task, request.kind, pickle.loads(request.parcel)), None))
        except Exception as error:
            return pack((None, Failure.of(error)))

    def _serve(self, task: Task, kind: str, value: Any) -> Any:
        return self._reply_to(task, value)

    def _end(self, seat: Seat, task: Task, ending: Done | Failed) -> None:
        seat.task, seat.idle_since = None, time.monotonic()
        if isinstance(ending, Done):
            try:
                result = pickle.loads(ending.result)
            except Exception as error:
                ending = Failed(f"The driver could not load the result: {sentence_for(error)}", traceback_of(error))
            else:
                self._finish(task, result)
                return
        if self._is_stopping and ending.is_cut_short:
            self._put_back(seat, task)
        else:
            self._finish(task, error=ending.error, trace=ending.trace)

    def _put_back(self, seat: Seat, task: Task) -> None:
        seat.task, seat.idle_since = None, time.monotonic()
        self._display.drop(task)
        self._waiting.appendleft(task)

    def _dismiss(self, seat: Seat) -> None:
        with contextlib.suppress(ValueError):
            self._seats.remove(seat)
        seat.worker.dismiss(is_idle=seat.is_ready and seat.task is None)


def _packed(task: Task) -> bytes:
    from canter.experiment.launch.parcels import pack

    try:
        return pack(task.job)
    except Exception as error:
        raise RunError(
            f"It cannot be pickled, to be sent to a worker: {described(error)}. "
            "Make such objects inside the job, or use the sequential launcher."
        ) from error
