"""Jobs on the nodes of a Ray cluster, which need share no disk with the driver."""

import contextlib
import math
import os
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.experiment.errors import RunError, described, shown
from canter.experiment.launch.base import Launcher, Pool, Task
from canter.experiment.launch.cores import available_cores
from canter.experiment.launch.dispatch import STOP_SECONDS, Seat, WorkerPool
from canter.experiment.launch.display import Display
from canter.experiment.launch.jobs import Answer
from canter.experiment.launch.messages import Done, Failed, Order
from canter.experiment.launch.modules import Modules, own_modules, own_search_path, read_source
from canter.experiment.text import counted
from canter.experiment.values import as_count, as_number
from canter.log.optional import require_installed

if TYPE_CHECKING:
    from canter.experiment.launch.mirror import Batch, Receiver

QUIET_SECONDS = 20.0
"""How long jobs wait for room in the cluster before the user is told."""
_CENSUS_SECONDS = 2.0
_CLOSE_SECONDS = 5.0


class RayLauncher(Launcher):
    """Runs jobs on a Ray cluster: the one that this process is connected to, if any, or else a private one.

    :param address: of a cluster to join instead, as `HOST:PORT`, `ray://HOST:PORT` or `auto`.
    :param workers: how many jobs may run at once. By default, as many as the cluster has room for.
    :param gpus: how many GPUs, or what share of one, Ray sets aside for each job.
    :param restarts: how often a job whose node is lost is started again.
    :param patience: seconds with no room for any job, after which those that wait fail.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        workers: int | None = None,
        threads: int = 1,
        gpus: float = 0,
        restarts: int = 3,
        patience: float = 600,
        experiment_runner: Callable[[Any], Any] | None = None,
    ) -> None:
        from canter.experiment.launch.ray_session import checked_address

        require_installed("ray", "ray", purpose="the ray launcher")
        super().__init__(experiment_runner, threads=threads)
        self.address = None if address in (None, "local") else checked_address(str(address))
        self.workers = None if workers is None else as_count("workers", workers)
        self.restarts = as_count("restarts", restarts, least=0)
        self.gpus, self.patience = _amount("gpus", gpus), _amount("patience", patience)
        if self.gpus > 1 and not self.gpus.is_integer():
            raise RunError(f"gpus must be a share of one GPU or a whole number, not {shown(gpus)}.")

    def _pool(self, answer: Answer | None, display: Display) -> Pool:
        return _RayPool(self, answer, display)


def _amount(name: str, value: Any) -> float:
    if (amount := math.inf if value == math.inf else as_number(value)) is None or not amount >= 0:
        raise RunError(f"{name} must be a number that is not negative, not {shown(value)}.")
    return float(amount)


class _Actor:
    """A worker behind a `Relay`. One call at a time is on its way, which carries messages there and back."""

    def __init__(self, ray: Any, handle: Any, closing: list[Any]) -> None:
        self.death: Failed | None = None
        self.call: Any = None
        self.is_placed = self.may_be_stale = False
        """Whether a node has taken it; and whether it has said nothing since its last job ended."""
        self.modules: set[Path] = set()
        self._ray, self._handle, self._closing = ray, handle, closing
        self._outbox: list[bytes] = []

    def post(self, message: bytes) -> None:
        self._outbox.append(message)

    def poll(self) -> None:
        if self.call is None:
            self.call, self._outbox = self._handle.exchange.remote(self._outbox), []

    def collect(self) -> list[bytes]:
        if self.call is None or not self._ray.wait([self.call], timeout=0)[0]:
            return []
        call, self.call = self.call, None
        try:
            messages, self.death = self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            self.death, self.is_placed = self._loss(error), False
            return []
        self.is_placed, self.may_be_stale = True, False
        return list(messages)

    def _loss(self, error: Exception) -> Failed:
        if self.is_placed:
            is_memory = isinstance(error, self._ray.exceptions.OutOfMemoryError)
            return Failed("Its node ran out of memory." if is_memory else "Its node was lost.", str(error), True)
        lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
        missing = [line for line in lines if "ModuleNotFoundError" in line]
        if missing:
            return Failed(f"canter must be installed on every node ({missing[-1].rstrip('.')}).", str(error))
        return Failed(f"Ray says: {lines[-1].rstrip('.')}.", str(error))

    def dismiss(self, *, is_idle: bool) -> None:
        """Ray ends an actor once its handle is gone and its calls have returned."""
        if self.is_placed:
            self._closing.append(self._handle.close.remote(is_idle))
        else:
            self._ray.kill(self._handle)
        self._handle = self.call = None


@dataclass
class _Home:
    """The driver's side of a job's folder."""

    receiver: "Receiver"
    outgoing: Iterator["Batch"] = field(default_factory=lambda: iter(()))


class _RayPool(WorkerPool):
    def __init__(self, launcher: RayLauncher, answer: Answer | None, display: Display) -> None:
        super().__init__(launcher.threads, answer, display)
        self._launcher = launcher
        self._homes: dict[Task, _Home] = {}
        self._closing: list[Any] = []
        self._room, self._next_census = 0, 0.0
        self._stranded_since: float | None = None
        self._has_warned = False

    @property
    def capacity(self) -> int:
        if self._launcher.workers is None and self._is_open and time.monotonic() >= self._next_census:
            self._next_census, gpus = time.monotonic() + _CENSUS_SECONDS, self._launcher.gpus
            self._room = sum(
                int(min(node.get("CPU", 0) / self._threads, node.get("GPU", 0) / gpus if gpus else math.inf))
                for node in (each["Resources"] for each in self._ray.nodes() if each["Alive"])
            )
        return self._launcher.workers or max(self._room, 1)  # asking for one is what makes an empty cluster grow

    def _start(self, stack: contextlib.ExitStack) -> None:
        from canter.experiment.launch.ray_session import ray_session
        from canter.experiment.launch.relay import Relay

        launcher = self._launcher
        cpus = (launcher.workers or max(available_cores() // self._threads, 1)) * self._threads
        self._ray = stack.enter_context(ray_session(launcher.address, cpus))
        self._relay = self._ray.remote(num_cpus=self._threads, num_gpus=launcher.gpus, max_restarts=0)(Relay)
        stack.callback(self._await_closing)

    def _await_closing(self) -> None:
        if self._closing:
            self._ray.wait(self._closing, num_returns=len(self._closing), timeout=_CLOSE_SECONDS)

    def _start_worker(self) -> _Actor:
        return _Actor(self._ray, self._relay.remote(), self._closing)

    def _wait(self, timeout: float) -> None:
        for seat in self._seats:
            if seat.task is not None or not seat.is_ready:
                seat.worker.poll()
        if calls := [seat.worker.call for seat in self._seats if seat.worker.call is not None]:
            self._ray.wait(calls, timeout=timeout)
        else:
            time.sleep(timeout)

    def _hand_out(self) -> None:
        super()._hand_out()
        now = time.monotonic()
        if not self._waiting or any(seat.worker.is_placed for seat in self._seats):
            self._stranded_since, self._has_warned = None, False
        elif self._stranded_since is None:
            self._stranded_since = now
        elif now - self._stranded_since >= self._launcher.patience:
            self._fail_waiting(f"{self._lack()} It waited for {self._launcher.patience:g} seconds.")
        elif now - self._stranded_since >= QUIET_SECONDS and not self._has_warned:
            self._has_warned = True
            wait = f"Jobs wait for up to {self._launcher.patience:g} seconds."
            warnings.warn(f"{self._lack()} {wait}", RuntimeWarning, stacklevel=1)

    def _lack(self) -> str:
        whole, free = self._ray.cluster_resources(), self._ray.available_resources()
        needs = {"CPU": self._threads, "GPU": self._launcher.gpus}
        facts = [
            f"a job needs {need:g} {kind}{'s' * (need != 1)} on one node, and {free.get(kind, 0):g} of the cluster's "
            f"{whole.get(kind, 0):g} are free"
            for kind, need in needs.items()
            if need
        ]
        return f"Ray has started no worker, most likely for lack of room: {'; '.join(facts)}."

    def _complete(self, order: Order, seat: Seat, task: Task) -> Order:
        if task.folder is not None and task not in self._homes:
            self._hold(task, task.folder)
        new = {path: root for path, root in own_modules().items() if path not in seat.worker.modules}
        modules = Modules([read_source(path, root) for path, root in new.items()], own_search_path())
        seat.worker.modules.update(new)
        return order._replace(modules=modules)

    def _hold(self, task: Task, folder: Path) -> None:
        from canter.experiment.folder import sole_writer
        from canter.experiment.launch.mirror import Receiver

        if os.path.lexists(folder) and not folder.is_dir():
            raise RunError(f"{folder} is a file, and a job needs a folder.")
        task.held.enter_context(sole_writer(folder))
        self._homes[task] = _Home(receiver := Receiver(folder))
        task.held.callback(self._homes.pop, task)
        task.held.callback(receiver.close)

    def _serve(self, task: Task, kind: str, value: Any) -> Any:
        if kind == "ask":
            return super()._serve(task, kind, value)
        home = self._homes[task]
        try:
            return self._next_batch(home, is_first=value) if kind == "fetch" else home.receiver.take(value)
        except OSError as error:
            raise RunError(f"The driver cannot keep the job's files in {task.folder} ({described(error)}).") from error
        finally:
            if self._is_stopping:
                self._deadline = time.monotonic() + STOP_SECONDS

    def _next_batch(self, home: _Home, is_first: bool) -> "Batch":
        from canter.experiment.launch.mirror import Sender

        if not is_first:
            return next(home.outgoing)
        home.outgoing = (sender := Sender(home.receiver.folder)).batches()
        batch = next(home.outgoing)
        if sender.links:  # the job could take its checkpoints for missing, and start over
            raise RunError(
                f"{sender.folder / sender.links[0]} is a link, and Ray's copy of a folder has none. "
                "Put the files themselves there, or use the local launcher."
            )
        return batch

    def _end(self, seat: Seat, task: Task, ending: Done | Failed) -> None:
        is_unheard, seat.worker.may_be_stale = seat.worker.may_be_stale, True
        if not (isinstance(ending, Failed) and ending.is_cut_short) or self._is_stopping:
            super()._end(seat, task, ending)
        elif task.restarts >= self._launcher.restarts and not is_unheard:
            again = f" It had been started again {counted(task.restarts, 'time')}." if task.restarts else ""
            super()._end(seat, task, ending._replace(error=ending.error + again))
        else:
            if not is_unheard:  # or the node was gone before it got the job
                task.restarts += 1
                self.note(f"{task.name}: {ending.error} It starts again from what it last saved.")
            self._put_back(seat, task)
