"""Writing a file so that a crash at any moment leaves either the old contents or the new."""

import contextlib
import errno
import io
import os
import platform
import re
import secrets
import stat
import sys
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

if sys.platform != "win32":
    import fcntl

STALE_SECONDS = 3600
"""After this long untouched, a temporary file is a leftover even where no lock can say so."""

_HOST = f"{zlib.crc32(platform.node().encode(errors='replace')):08x}"
_TEMPORARY = re.compile(r"\..*\.(?P<host>[0-9a-f]{8})-[0-9a-f]{12}\.canter\.tmp", re.DOTALL)
_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
_NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EDQUOT)
_LARGE_FOLDER, _SWEEP_SECONDS = 1000, 60
_next_sweeps: dict[Path, float] = {}


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that becomes ``path`` when the block ends, and vanishes if the block raises.

    A symbolic link is written through. A file that is replaced keeps its permissions; a new one follows the umask.
    A write that fails raises an `OSError` that names ``path``, whatever the block makes of it.
    """
    existing = os.stat(path) if os.path.exists(path) else None
    if existing and not stat.S_ISREG(existing.st_mode):
        with _watched(_Watched(path, "w"), path) as stream:  # a rename would put a file in place of a pipe or a device
            yield stream
        return
    if existing and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = Path(os.path.realpath(path))
    _sweep(target.parent)  # first, since it may make the room that this write needs
    temporary = target.with_name(f".{target.name[:40]}.{_HOST}-{secrets.token_hex(6)}.canter.tmp")
    try:
        with _claimed(temporary) as descriptor:
            if existing:
                with contextlib.suppress(OSError):  # some mounted file systems have no permissions to set
                    os.chmod(temporary, stat.S_IMODE(existing.st_mode))
            # The descriptor outlives the file object, which a text wrapper in the block may close.
            with _watched(_Watched(descriptor, "w", closefd=False), path) as file:
                yield file
            os.fsync(descriptor)
            if sys.platform != "win32":
                os.replace(temporary, target)  # while it is locked
        if sys.platform == "win32":
            os.replace(temporary, target)  # which an open file does not allow there
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and (
            error.filename == str(temporary) or (error.filename is None and error.errno in (*_NO_ROOM, errno.EIO))
        ):
            error.filename = os.fspath(path)
        raise
    sync_folder(target.parent)


def write_file(path: str | os.PathLike[str], contents: bytes) -> None:
    with atomic_write(path) as file:
        file.write(contents)


def sync_folder(path: Path) -> None:
    """Makes the renames in a folder outlast a loss of power."""
    with contextlib.suppress(OSError), _opened(path, os.O_RDONLY) as folder:
        os.fsync(folder)  # Windows and some network file systems cannot


def is_temporary(name: str) -> bool:
    """Whether this is the name of a file that `atomic_write` has not finished."""
    return _TEMPORARY.fullmatch(name) is not None


def remove_leftovers(folder: str | os.PathLike[str]) -> None:
    """Delete the temporary files that killed writers left directly in ``folder``, however recently and from wherever.

    It is for a folder that the caller has locked. In any other, `atomic_write` removes those that it can be sure of.
    """
    _remove_unlocked(Path(folder), _names_in(folder), is_ours=True)


class _Watched(io.FileIO):
    """Remembers a failed write: torch and zipfile report one as another error, and a careless writer not at all."""

    failure: OSError | None = None

    def write(self, data: Any, /) -> int:
        try:
            return super().write(data)
        except OSError as error:
            self.failure = self.failure or error
            raise


@contextlib.contextmanager
def _watched(raw: _Watched, path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    file = io.BufferedWriter(raw)
    try:
        yield file
        file.close()
    except Exception:
        if raw.failure is None:
            raise
    finally:
        with contextlib.suppress(OSError):  # the block's own error matters more, be it Ctrl-C
            file.close()
    if raw.failure is not None:
        raise OSError(raw.failure.errno, raw.failure.strerror, os.fspath(path))


@contextlib.contextmanager
def _opened(path: Path, flags: int) -> Iterator[int]:
    descriptor = os.open(path, flags, 0o666)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _claimed(temporary: Path) -> Iterator[int]:
    """A new file, locked for as long as this process lives and the block lasts."""
    while True:
        with _opened(temporary, _CREATE) as descriptor:
            if sys.platform != "win32":
                with contextlib.suppress(OSError):  # a file system without locks
                    fcntl.flock(descriptor, fcntl.LOCK_EX)
            if temporary.exists():  # or another writer took it for a leftover in the moment before the lock
                yield descriptor
                return


def _sweep(folder: Path) -> None:
    """Listing a folder of thousands of checkpoints costs more than a save, so that is done only now and then."""
    if time.monotonic() >= _next_sweeps.get(folder, 0):
        _remove_unlocked(folder, names := _names_in(folder), is_ours=False)
        if len(names) > _LARGE_FOLDER:
            _next_sweeps[folder] = time.monotonic() + _SWEEP_SECONDS


def _names_in(folder: str | os.PathLike[str]) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def _remove_unlocked(folder: Path, names: list[str], is_ours: bool) -> None:
    """A free lock shows that a writer on this machine is dead. Another machine's locks may not be seen here."""
    for match in filter(None, map(_TEMPORARY.fullmatch, names)):
        with contextlib.suppress(OSError):  # it is locked, or gone, or another user's
            status = (file := folder / match[0]).lstat()
            if not stat.S_ISREG(status.st_mode):
                continue
            is_stale = is_ours or time.time() - status.st_mtime > STALE_SECONDS
            with contextlib.ExitStack() as held:
                if (_lock_if_free(file, held) and match["host"] == _HOST) or is_stale:
                    file.unlink()


def _lock_if_free(file: Path, held: contextlib.ExitStack) -> bool:
    """False where there are no locks. Raises `BlockingIOError` if the writer lives."""
    if sys.platform == "win32":
        return False
    descriptor = held.enter_context(_opened(file, os.O_RDONLY))
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True
