"""The hidden file beside a log which says that a checkpointed run keeps it, and is locked while that run lives.

A script opens its logs before `learn` can restore them, or can refuse a second process. The mark is how it knows to
leave them alone until then.
"""

import contextlib
import os
import sys
import weakref
from pathlib import Path

if sys.platform != "win32":
    import fcntl

_LONGEST_PATH = 4096


class LogInUse(RuntimeError):
    """A checkpointed run in another process is writing this log."""


class _Hold:
    """One process's share of a lock. Workers that add to one monitor file have a share each."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        self.close = weakref.finalize(self, os.close, self.descriptor)
        if sys.platform != "win32":
            with contextlib.suppress(OSError):  # a file system without locks
                fcntl.flock(self.descriptor, fcntl.LOCK_SH)


_holds: weakref.WeakValueDictionary[Path, _Hold] = weakref.WeakValueDictionary()


def _forget_holds() -> None:
    """A child would otherwise keep its parent's locks alive, and take them for its own."""
    for hold in list(_holds.values()):
        hold.close()
    _holds.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_holds)


def beside(log: Path, suffix: str) -> Path:
    """A name that readers of logs pass over. TensorBoard reads whatever has `tfevents` in its name."""
    return log.with_name(f".{log.name.replace('tfevents', 'tf-events')}.{suffix}")


class Mark:
    """Made when a log is opened.

    Attributes:
        was_set: A run kept the log then, and its checkpoints were still there.
        is_foreign: That run was alive, in another process.
    """

    def __init__(self, log: str | os.PathLike[str]) -> None:
        self._log = Path(os.path.realpath(log))
        self._path = beside(self._log, "kept")
        self._hold: _Hold | None = None
        self.was_set = bool(target := self._target()) and os.path.isdir(self._path.parent / target)
        self.is_foreign = self.was_set and self._is_held_elsewhere()

    def check_free(self) -> None:
        """Call it before each write."""
        if self.is_foreign and self._is_held_elsewhere():
            raise LogInUse(
                f"{self._log} is in use: another process is logging a checkpointed run to it. Wait for that one to "
                "end, or log somewhere else."
            )
        self.is_foreign = False

    def take(self, folder: Path) -> None:
        """Says that the run whose side files are in `folder` keeps the log."""
        self.is_foreign = False
        try:
            target = os.path.relpath(os.path.realpath(folder), self._path.parent)  # the two may be moved together
        except ValueError:  # another drive
            target = os.path.realpath(folder)
        with contextlib.suppress(OSError):  # the copy of the log is what counts, and a mark only spares using it
            hold = _holds.get(self._path)
            if hold is None or not (self._path.exists() and os.path.samefile(hold.descriptor, self._path)):
                hold = _holds[self._path] = _Hold(self._path)
            self._hold = hold
            if self._target() != target:
                self._path.write_bytes(os.fsencode(target))

    def release(self) -> None:
        self._hold = None

    def _target(self) -> str:
        try:
            with self._path.open("rb") as file:
                return os.fsdecode(file.read(_LONGEST_PATH))
        except (OSError, ValueError):
            return ""

    def _is_held_elsewhere(self) -> bool:
        if self._path in _holds:
            return False
        if sys.platform == "win32":
            try:
                os.rename(self._path, self._path)  # which is refused while anybody has it open
            except OSError as error:
                return isinstance(error, PermissionError)
            return False
        try:
            with self._path.open("r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False
