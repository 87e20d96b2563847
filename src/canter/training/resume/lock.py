"""One writer for each run folder."""

import os
import threading
from pathlib import Path
from typing import Any

_PATIENCE = 1.0
"""Seconds. A process that has just been killed may not have let go yet."""
_held: set[tuple[Path, int, int]] = set()


class FolderInUse(RuntimeError):
    """Another process or thread is training into this folder."""


class FolderLock:
    """Holds a folder, which is made if need be. The system lets go of it when the process ends, however that happens.

    A thread may take a lock that it holds already.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self._lock: Any = None

    def __enter__(self) -> "FolderLock":
        import filelock

        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"Checkpoints need a folder, and {self.path} is a file.")
        self.path.mkdir(parents=True, exist_ok=True)
        self._key = self.path.resolve(), os.getpid(), threading.get_ident()
        if self._key not in _held:
            lock = filelock.FileLock(self._key[0] / "lock")
            try:
                lock.acquire(timeout=_PATIENCE)
            except filelock.Timeout:
                raise FolderInUse(
                    f"{self.path} is in use: another process is training into it, and holds its lock. Wait for that "
                    "one to end, or give this run a folder of its own."
                ) from None
            self._lock = lock
            _held.add(self._key)
        return self

    def __exit__(self, *error: object) -> None:
        if self._lock is not None and self._key[1] == os.getpid():
            _held.discard(self._key)
            self._lock.release()
            self._lock = None
