"""Side files that only grow, so that each checkpoint writes what is new and the older ones stay valid."""

import os
import secrets
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

_CHUNK = 1 << 20
_SUBFOLDER = "logs"
_LIST_BLOCK = 2048


def chunks_of(file: BinaryIO, start: int, end: int) -> Iterator[bytes]:
    """Fewer bytes if the file is shorter."""
    file.seek(start)
    while start < end and (chunk := file.read(min(_CHUNK, end - start))):
        start += len(chunk)
        yield chunk


def has_checksum(path: Path, start: int, end: int, checksum: int) -> bool:
    return checksum_of(path, start, end) == (end - start, checksum)


def checksum_of(path: Path, start: int, end: int) -> tuple[int, int]:
    """How many of those bytes there are, and their CRC-32."""
    size = found = 0
    if os.path.isfile(path):
        with path.open("rb") as file:
            for chunk in chunks_of(file, start, end):
                size, found = size + len(chunk), zlib.crc32(chunk, found)
    return size, found


def side_path(folder: Path, name: str) -> Path:
    """A name from a checkpoint cannot lead out of the folder."""
    return folder / _SUBFOLDER / f"{Path(name).name}.copy"


class Journal:
    """The bytes from `start` to `end` of a file of its own. Those before `start` are for older checkpoints."""

    def __init__(self, folder: Path, state: dict[str, Any] | None = None) -> None:
        state = state or {"name": secrets.token_hex(8), "start": 0, "end": 0, "checksum": 0}
        self.folder, self.name, self.path = folder, state["name"], side_path(folder, state["name"])
        self.start, self.end, self.checksum = state["start"], state["end"], state["checksum"]

    def __len__(self) -> int:
        return self.end - self.start

    def state(self) -> dict[str, Any]:
        return {"name": self.name, "start": self.start, "end": self.end, "checksum": self.checksum}

    def can_grow_in(self, folder: Path) -> bool:
        """Not if the run has another folder now, or this one was emptied."""
        return folder == self.folder and (self.path.stat().st_size if self.path.is_file() else 0) >= self.end

    def is_whole(self) -> bool:
        return has_checksum(self.path, self.start, self.end, self.checksum)

    def start_again(self) -> None:
        self.start, self.checksum = self.end, 0

    def extend(self, chunks: Iterable[bytes]) -> None:
        """Whatever lies past `end` was written for a checkpoint that failed, or that the run has fallen back from."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        checksum = self.checksum
        try:
            with self.path.open("r+b") as file:
                file.seek(self.end)
                for chunk in chunks:
                    file.write(chunk)
                    checksum = zlib.crc32(chunk, checksum)
                end = file.truncate()
                os.fsync(file.fileno())
        except OSError as error:
            error.filename = error.filename or str(self.path)
            raise
        self.end, self.checksum = end, checksum

    def read(self, first: int = 0, last: int | None = None) -> Iterator[bytes]:
        if len(self):
            with self.path.open("rb") as file:
                yield from chunks_of(file, self.start + first, self.end if last is None else self.start + last)


class ListCopy:
    """Keeps a list of numbers that grows all through a run. Its last few stay in the checkpoint, to spare a sync."""

    def __init__(self, dtype: str) -> None:
        self._dtype = np.dtype(dtype)
        self._journal: Journal | None = None

    def capture(self, values: list[Any], folder: Path) -> dict[str, Any]:
        if self._journal is None or not self._journal.can_grow_in(folder):
            self._journal = Journal(folder)
        journal, size = self._journal, self._dtype.itemsize
        count = len(journal) // size
        first = max(count - _LIST_BLOCK, 0)
        if np.array(values[first:count], self._dtype).tobytes() != b"".join(journal.read(first * size)):
            journal.start_again()  # its owner has cleared or trimmed it
            count = 0
        rest = np.array(values[count:], self._dtype)
        if len(rest) >= _LIST_BLOCK:
            journal.extend([rest.tobytes()])
            rest = rest[:0]
        return {"journal": journal.state(), "rest": rest}

    def restore(self, values: list[Any], state: dict[str, Any], folder: Path) -> bool:
        """False if the side file is damaged, so that only the last few are back."""
        journal = Journal(folder, state["journal"])
        is_whole = journal.is_whole()
        self._journal = journal if is_whole else None
        early = np.frombuffer(b"".join(journal.read()) if is_whole else b"", self._dtype)
        values[:] = early.tolist() + state["rest"].tolist()
        return is_whole
