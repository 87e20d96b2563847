"""Writing a file so that a crash at any moment leaves either the old contents or the new."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


@contextlib.contextmanager
def atomic_write(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a binary file that becomes ``path`` when the block ends, and vanishes if the block raises.

    A symbolic link is written through. A file that is replaced keeps its permissions; a new one follows the umask.
    """
    existing = os.stat(path) if os.path.exists(path) else None
    if existing and not stat.S_ISREG(existing.st_mode):
        with open(path, "wb") as stream:  # a rename would put a file in the place of a pipe or a device
            yield stream
        return
    if existing and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))

    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:40]}.{secrets.token_hex(6)}.tmp")
    try:
        with open(temporary, "xb") as file:
            if existing:
                with contextlib.suppress(OSError):  # some mounted file systems have no permissions to set
                    os.chmod(temporary, stat.S_IMODE(existing.st_mode))
            yield file
        _sync(temporary, os.O_WRONLY)  # by name, because a text wrapper in the block may have closed the file
        os.replace(temporary, target)
    except BaseException as error:
        with contextlib.suppress(OSError):
            temporary.unlink()
        if isinstance(error, OSError) and error.filename == str(temporary):
            error.filename = os.fspath(path)
        raise
    with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a directory
        _sync(target.parent, os.O_RDONLY)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
