"""What Ray runs on a node: an actor that starts a worker process, and passes messages between it and the driver.

The job is not in the actor itself. So it has a main thread that signals reach, and its crash is told from a lost node.
"""

import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

import filelock

from canter.envs.processes import Family
from canter.experiment.launch.messages import Failed
from canter.experiment.launch.process import WorkerProcess, end_family, wait_for_any

_PREFIX = "canter-scratch-"
_PATIENCE = 0.25
"""Seconds that a call waits for the worker to say something."""
_SETTLED = 60
"""Seconds, after which a scratch folder's owner has surely taken its lock."""


class Relay:
    def __init__(self) -> None:
        _remove_abandoned(Path(tempfile.gettempdir()))
        self._scratch = Path(tempfile.mkdtemp(prefix=_PREFIX))
        self._lock = filelock.FileLock(self._scratch / "lock")
        self._lock.acquire()
        self._family = Family()
        self._worker = WorkerProcess(self._family, "spawn", self._scratch)

    def exchange(self, messages: list[bytes]) -> tuple[list[bytes], Failed | None]:
        """Gives the worker these. Returns what it has said, and how it died if it has."""
        for message in messages:
            self._worker.post(message)
        deadline = time.monotonic() + _PATIENCE
        while not (heard := self._worker.collect()) and self._worker.death is None:
            if (left := deadline - time.monotonic()) <= 0:
                break
            wait_for_any([self._worker], left)
        return heard, self._worker.death

    def close(self, is_idle: bool) -> None:
        self._worker.dismiss(is_idle=is_idle)
        end_family(self._family)
        self._lock.release()
        shutil.rmtree(self._scratch, ignore_errors=True)


def _remove_abandoned(parent: Path) -> None:
    """The scratch folders of actors that were killed along with their workers. Each may hold a replay buffer."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):  # which includes a lock that is held
            status = folder.lstat()
            is_mine = not hasattr(os, "getuid") or status.st_uid == os.getuid()
            if is_mine and not folder.is_symlink() and time.time() - status.st_mtime > _SETTLED:
                with filelock.FileLock(folder / "lock", timeout=0):
                    pass
                shutil.rmtree(folder)
