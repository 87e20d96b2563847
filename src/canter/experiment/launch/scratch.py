"""Where a worker runs a job: in the job's own folder or, on another machine, in a copy that it sends back."""

import contextlib
import os
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from canter.experiment.launch.line import Line
from canter.experiment.launch.messages import Order
from canter.experiment.launch.mirror import Receiver, Sender
from canter.experiment.launch.modules import install_modules
from canter.training.resume.signals import DeferredSignals


class Site:
    """On the driver's machine."""

    @contextlib.contextmanager
    def folder_for(self, order: Order) -> Iterator[Path | None]:
        yield None if order.folder is None else Path(order.folder)

    def save(self) -> None:
        """Brings the driver's folder up to date."""

    def as_on_driver(self, text: str) -> str:
        """With the paths that the user knows."""
        return text

    def explain(self, error: BaseException) -> str | None:
        """Why a job failed, if this site is the cause."""
        return None

    def close(self) -> None:
        """Deletes what it has made."""


class Scratch(Site):
    def __init__(self, root: Path, line: Line) -> None:
        self._root, self._line = Path(os.path.realpath(root)), line
        self._sender: Sender | None = None
        self._paths = "", ""

    @contextlib.contextmanager
    def folder_for(self, order: Order) -> Iterator[Path | None]:
        if order.modules is not None:
            install_modules(order.modules, self._root / "modules")
        if order.folder is None:
            yield None
            return
        folder = self._root / "job" / (Path(order.folder).name or "run")
        self._paths = str(folder), order.folder
        try:
            self._fetch(folder)
            try:
                yield folder
            except BaseException:
                with contextlib.suppress(Exception):  # the job's own error matters more
                    self.save()
                raise
            self.save()
        finally:
            self._sender = None
            shutil.rmtree(folder.parent, ignore_errors=True)

    def _fetch(self, folder: Path) -> None:
        shutil.rmtree(folder.parent, ignore_errors=True)
        folder.mkdir(parents=True)
        receiver, is_first = Receiver(folder, is_durable=False), True
        while True:
            receiver.take(batch := self._line.request("fetch", is_first))
            if batch.commit is not None:
                break
            is_first = False
        self._sender = Sender(folder)
        self._sender.take_as_sent()

    def save(self) -> None:
        if self._sender is not None:
            with DeferredSignals(lambda: True):  # or the two sides would disagree on what the driver has
                for batch in self._sender.batches():
                    self._line.request("store", batch)

    def as_on_driver(self, text: str) -> str:
        return text.replace(*self._paths)

    def explain(self, error: BaseException) -> str | None:
        causes: list[BaseException] = [error]
        while (cause := causes[-1].__cause__) is not None and cause not in causes:
            causes.append(cause)
        missing = [each.name for each in causes if isinstance(each, ModuleNotFoundError) and each.name]
        if not missing:
            return None
        return (
            f"The module {missing[-1]} is missing on the node {socket.gethostname()}. Install it on every node or, "
            "if it is your own, import it in the driver, which then sends it along."
        )

    def close(self) -> None:
        shutil.rmtree(self._root, ignore_errors=True)
