"""Machine code on disk. A cache that is damaged or cannot be written costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import stat
import tempfile
import time
from pathlib import Path

import platformdirs

MOST_BYTES = 256 << 20
"""Beyond this, the entries that were used longest ago are deleted. A model's programs take some hundreds of KB."""
BLOCK_BYTES = 4096
ABANDONED_AFTER = 3600
"""Seconds, after which a partly written entry is taken for that of a process that was killed."""

_DIGEST_BYTES = hashlib.sha256().digest_size
_OWN_NAME = re.compile(r"[0-9a-f]{64}\.(bin|\w+\.part)")
"""Nothing else is ever deleted: the folder may hold the user's files too."""
_room: dict[Path, int] = {}
"""Bytes that this process may add to a folder before it measures that again."""


def cache_folder() -> Path:
    try:
        return Path(os.environ.get("CANTER_CACHE_DIR") or platformdirs.user_cache_dir("canter")).expanduser()
    except RuntimeError as error:  # a container's user may have no home
        raise FileNotFoundError(f"there is no cache folder: {error}") from error


def _digest(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def read_entry(key: str) -> bytes | None:
    """The code stored under `key`, or None if there is none or it is not whole."""
    try:
        path = cache_folder() / f"{key}.bin"
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > MOST_BYTES:  # reading a pipe would never end
            return None
        entry = path.read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    if digest != _digest(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def write_entry(key: str, code: bytes) -> None:
    """Writers of one key write the same bytes, and each renames a whole file into place. The digest replaces a sync."""
    with contextlib.suppress(OSError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(folder, _on_disk(_DIGEST_BYTES + len(code)))
        handle, name = tempfile.mkstemp(dir=folder, prefix=f"{key}.", suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(name, folder / f"{key}.bin")
        finally:
            Path(name).unlink(missing_ok=True)


def _on_disk(nbytes: int) -> int:
    return (nbytes // BLOCK_BYTES + 1) * BLOCK_BYTES


def _make_room(folder: Path, nbytes: int) -> None:
    """Listing a full folder takes as long as compiling a small program, so it frees enough for many entries."""
    room = _room.get(folder, 0) - nbytes
    if room < 0:
        room = MOST_BYTES // 16
        _shrink(folder, MOST_BYTES - room - nbytes)
    _room[folder] = room


def _shrink(folder: Path, most_bytes: int) -> None:
    entries = []
    for name in filter(_OWN_NAME.fullmatch, os.listdir(folder)):
        with contextlib.suppress(OSError):  # another process may be doing the same
            status = (folder / name).lstat()
            if name.endswith(".bin"):
                entries.append((status.st_mtime, _on_disk(status.st_size), name))
            elif time.time() - status.st_mtime > ABANDONED_AFTER:
                (folder / name).unlink()
    total = 0
    for _, nbytes, name in sorted(entries, reverse=True):
        total += nbytes
        if total > most_bytes:
            with contextlib.suppress(OSError):
                (folder / name).unlink()
