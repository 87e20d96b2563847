"""What runs in a worker process: one job after another, each in the main thread, where signals reach it."""

import gc
import os
import signal
import socket
import sys
import time
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

from canter.envs.host import encode
from canter.envs.processes import leave_signals_to_parent
from canter.experiment.errors import RunError, described
from canter.experiment.launch.base import sentence_for, traceback_of
from canter.experiment.launch.conditions import name_of_class
from canter.experiment.launch.jobs import Progress
from canter.experiment.launch.line import SIGNALS, Forwarded, Line
from canter.experiment.launch.messages import Done, Failed, Order, Ready, Warned
from canter.experiment.launch.parcels import unpack, unpack_registry
from canter.experiment.launch.scratch import Scratch, Site
from canter.version import __version__

_SECONDS_A_REPORT = 0.1


def serve(down: socket.socket, up: socket.socket, scratch: Path | None) -> None:
    """Runs jobs until the driver hangs up. With `scratch`, it runs them in copies of their folders in there."""
    leave_signals_to_parent()
    line = Line(down, up)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, SIGNALS)
    site = Site() if scratch is None else Scratch(scratch, line)
    sys.stdout, sys.stderr = Forwarded("stdout", line), Forwarded("stderr", line)
    gc.freeze()  # so that collecting after each job takes no time
    try:
        line.send(Ready(__version__))
        while (order := line.next_order()) is not None:
            ending = _carry_out(order, line, site)
            gc.collect()  # a model is in cycles, with its replay buffer and its hold on its logs
            for stream in (sys.stdout, sys.stderr):
                if isinstance(stream, Forwarded):
                    stream.end_line()
            line.send(ending)
    finally:
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
        site.close()


def _carry_out(order: Order, line: Line, site: Site) -> Done | Failed:
    def show_warning(message: Warning | str, category: type, file: str, number: int, *_: Any, **__: Any) -> None:
        line.send(Warned(site.as_on_driver(str(message)), name_of_class(category), file, number))

    def interrupt(number: int, frame: FrameType | None) -> None:
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    warnings.showwarning = show_warning  # type: ignore[assignment]
    line.forget_signals()
    try:
        try:
            for number in SIGNALS:
                signal.signal(number, interrupt)
            return Done(_pickled(_run(order, line, site)))
        finally:
            leave_signals_to_parent()
    except BaseException as error:
        stopped_by = line.signal_received() if isinstance(error, KeyboardInterrupt | SystemExit) else None
        reason = site.explain(error) or sentence_for(error) if stopped_by is None else f"{stopped_by.name} stopped it."
        return Failed(site.as_on_driver(reason), site.as_on_driver(traceback_of(error)), stopped_by is not None)


def _run(order: Order, line: Line, site: Site) -> Any:
    if order.place is not None:
        os.chdir(order.place[0])
        sys.path[:] = order.place[1]
    with site.folder_for(order) as folder:
        with warnings.catch_warnings():
            _allow_registering_again()
            unpack_registry(order.registry)
            try:
                job = unpack(order.job)
            except Exception as error:
                raise RunError(f"The worker could not load the job: {sentence_for(error)}") from error
        with order.conditions.applied():
            _allow_registering_again()
            return job.run(folder, _Link(line, site))


def _allow_registering_again() -> None:
    """The driver's registry is here before the modules that filled it are imported."""
    warnings.filterwarnings("ignore", ".*Overriding environment .* already in registry")


def _pickled(result: Any) -> bytes:
    try:
        return encode(result)
    except Exception as error:
        raise RunError(f"The job's result cannot be pickled, to be sent to the driver: {described(error)}.") from error


class _Link:
    def __init__(self, line: Line, site: Site) -> None:
        self._line, self._site = line, site
        self._next_report = 0.0

    def report(self, progress: Progress) -> None:
        if (now := time.monotonic()) >= self._next_report:
            self._next_report = now + _SECONDS_A_REPORT
            step, total, score = progress
            self._line.offer(Progress(int(step), int(total), None if score is None else float(score)))

    def ask(self, question: Any) -> Any:
        return self._line.request("ask", question)

    def saved(self) -> None:
        self._site.save()
