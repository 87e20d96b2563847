"""Machine code on disk. A cache that is damaged or cannot be written costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import platformdirs

_DIGEST_BYTES = hashlib.sha256().digest_size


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
        entry = (cache_folder() / f"{key}.bin").read_bytes()
    except OSError:
        return None
    digest, code = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return code if digest == _digest(key, code) else None


def write_entry(key: str, code: bytes) -> None:
    """Writers of one key write the same bytes, and each renames a whole file into place. The digest replaces a sync."""
    with contextlib.suppress(OSError):
        folder = cache_folder()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_digest(key, code) + code)
            os.replace(name, folder / f"{key}.bin")
        finally:
            Path(name).unlink(missing_ok=True)
