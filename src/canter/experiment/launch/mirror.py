"""Keeping a copy of a folder on another machine: only what has changed, in bounded pieces, and safe from a kill.

Files are put together in a staging folder, and then renamed into place in the order in which the job wrote them.
Deletions come last. So the copy always holds a checkpoint with all its parts, and `finished` only with the rest.
"""

import contextlib
import os
import shutil
import stat
import time
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import xxhash

from canter.experiment.errors import RunError, shown
from canter.store.atomic import is_temporary, sync_folder

BLOCK = 1 << 18
"""Bytes. A file is compared with its copy a block at a time."""
BATCH = 1 << 23
"""Bytes in one message."""
_PIECE_COST = 256
_CLOCK_TICK_NS = 2 * 10**9
"""The coarsest of file systems' clocks. A file this new may change again and keep its time."""
_LOCK = "lock"
_PART, _OTHER, _CHECKPOINT, _MARKER = range(4)
STAGING = ".canter-incoming"


class Piece(NamedTuple):
    name: str
    offset: int
    data: bytes
    is_patch: bool
    """Whether the rest of the file is as it was."""


class Written(NamedTuple):
    name: str
    size: int
    digest: bytes


class Commit(NamedTuple):
    written: list[Written]
    deleted: list[str]
    folders: list[str]


class Batch(NamedTuple):
    is_first: bool
    pieces: list[Piece]
    commit: Commit | None
    """Only in the last of a transfer."""


class _Known(NamedTuple):
    stamp: tuple[int, ...] | None
    hashes: list[bytes]


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino


def _hashed_blocks(path: Path) -> Iterator[tuple[bytes, bytes]]:
    with path.open("rb") as file:
        while block := file.read(BLOCK):
            yield block, xxhash.xxh3_128_digest(block)


def _digest(hashes: list[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join(hashes))


def _rank(name: str) -> int:
    """Orders the files of one moment. The names are those of docs/resume.md."""
    path = PurePosixPath(name)
    if "parts" in path.parts[:-1]:
        return _PART
    return _CHECKPOINT if path.match("checkpoint-*.zip") else _MARKER if path.name == "finished" else _OTHER


def _in_order_of_writing(files: dict[str, os.stat_result]) -> list[str]:
    """A part that has grown since a checkpoint was written still goes before it."""
    first = min((status.st_mtime_ns for name, status in files.items() if _rank(name) == _CHECKPOINT), default=None)

    def moment(name: str) -> tuple[int, int, str]:
        written = files[name].st_mtime_ns
        return (min(written, first) if first is not None and _rank(name) == _PART else written), _rank(name), name

    return sorted(files, key=moment)


class Sender:
    """It leaves out links, locks and half-written files."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.links: list[str] = []
        self._known: dict[str, _Known] = {}
        self._folders: set[str] = set()

    def take_as_sent(self) -> None:
        """For a folder that has just been received."""
        for _ in self.batches():
            pass

    def batches(self) -> Iterator[Batch]:
        """One transfer, of all that has changed since the last one that was taken to its end."""
        settled = time.time_ns() - _CLOCK_TICK_NS
        files, folders = self._scan()
        known = {name: self._known[name] for name in files.keys() & self._known}
        changed = {name: files[name] for name in files if name not in known or known[name].stamp != _stamp(files[name])}
        pieces: list[Piece] = []
        written, room, is_first = [], BATCH, True
        for name in _in_order_of_writing(changed):
            old, hashes = known.get(name), list[bytes]()
            with contextlib.suppress(FileNotFoundError):
                for piece in self._pieces(name, old, hashes):
                    if (room := room - len(piece.data) - _PIECE_COST) < 0:
                        yield Batch(is_first, pieces, None)
                        pieces, room, is_first = [], BATCH - len(piece.data) - _PIECE_COST, False
                    pieces.append(piece)
                if old is None or old.hashes != hashes:
                    written.append(Written(name, piece.offset, _digest(hashes)))
                known[name] = _Known(_stamp(files[name]) if files[name].st_mtime_ns < settled else None, hashes)
        deleted = sorted(self._known.keys() - known, key=_rank, reverse=True)
        deleted += sorted(self._folders - folders - files.keys(), reverse=True)
        yield Batch(is_first, pieces, Commit(written, deleted, sorted(folders - self._folders)))
        self._known, self._folders = known, folders

    def _pieces(self, name: str, old: _Known | None, hashes: list[bytes]) -> Iterator[Piece]:
        """The blocks that differ and, if the file does, an empty piece at its end. Fills `hashes`."""
        size = 0
        for index, (block, found) in enumerate(_hashed_blocks(self.folder / name)):
            if old is None or old.hashes[index : index + 1] != [found]:
                yield Piece(name, size, block, old is not None)
            hashes.append(found)
            size += len(block)
        if old is None or old.hashes != hashes:
            yield Piece(name, size, b"", old is not None)

    def _scan(self) -> tuple[dict[str, os.stat_result], set[str]]:
        files, folders, self.links = {}, set(), []
        pending = [self.folder] if self.folder.is_dir() else []
        while pending:
            folder = pending.pop()
            with contextlib.suppress(FileNotFoundError):
                names = os.listdir(folder)
                if folder != self.folder and names != [_LOCK]:
                    folders.add(folder.relative_to(self.folder).as_posix())
                for path in (folder / name for name in names if name != STAGING and not is_temporary(name)):
                    with contextlib.suppress(FileNotFoundError):
                        status, name = path.lstat(), path.relative_to(self.folder).as_posix()
                        if stat.S_ISDIR(status.st_mode):
                            pending.append(path)
                        elif stat.S_ISLNK(status.st_mode):
                            self.links.append(name)
                        elif stat.S_ISREG(status.st_mode) and path.name != _LOCK:
                            files[name] = status
        return files, folders


class Receiver:
    """:param is_durable: sync what is written, so that it outlasts a loss of power."""

    def __init__(self, folder: Path, *, is_durable: bool = True) -> None:
        self.folder, self._is_durable = Path(os.path.realpath(folder)), is_durable
        # Beside the folder if it can be: one that is still empty has to look so after a kill.
        is_parent_usable = os.access(self.folder.parent, os.W_OK) and not os.path.ismount(self.folder)
        key = xxhash.xxh32_hexdigest(os.fsencode(self.folder.name))
        self._staging = self.folder.parent / f"{STAGING}-{key}" if is_parent_usable else self.folder / STAGING
        self._staged: dict[str, tuple[Path, bool]] = {}

    def take(self, batch: Batch) -> None:
        if batch.is_first:
            self.close()
        for piece in batch.pieces:
            self._stage(piece)
        if batch.commit is not None:
            try:
                self._commit(batch.commit)
            finally:
                self.close()

    def close(self) -> None:
        """Drops an unfinished transfer, also one of an earlier process."""
        self._staged = {}
        shutil.rmtree(self._staging, ignore_errors=True)

    def _target(self, name: str) -> Path:
        parts = name.split("/")
        is_plain = all(part not in ("", ".", "..") and "\0" not in part and Path(part).name == part for part in parts)
        target = self.folder.joinpath(*parts)
        if not (is_plain and Path(os.path.realpath(target)) == target) or STAGING in parts:
            raise RunError(f"A job may write only inside {self.folder}, and through no link: not {shown(name)}.")
        return target

    def _stage(self, piece: Piece) -> None:
        if piece.name not in self._staged:
            target = self._target(piece.name)
            self._staging.mkdir(parents=True, exist_ok=True)
            path = self._staging / str(len(self._staged))
            if piece.is_patch and target.is_file():
                shutil.copy(target, path)
            path.touch()
            self._staged[piece.name] = path, piece.is_patch
        with self._staged[piece.name][0].open("r+b") as file:
            file.seek(piece.offset)
            file.write(piece.data)

    def _commit(self, commit: Commit) -> None:
        moves = [(self._completed(written), self._target(written.name)) for written in commit.written]
        deleted, folders = list(map(self._target, commit.deleted)), list(map(self._target, commit.folders))
        last: Path | None = None
        for path, target in moves:
            if last is not None and last != target.parent:
                self._sync(last)
            self._make_folder(last := target.parent)
            if target.is_dir():
                shutil.rmtree(target)
            os.replace(path, target)
        if last is not None:
            self._sync(last)
        for folder in folders:
            self._make_folder(folder)
        for path in (path for path in deleted if path not in folders):
            with contextlib.suppress(OSError):  # a folder holds something else as well, or a viewer has the file open
                path.rmdir() if path.is_dir() else path.unlink()

    def _completed(self, written: Written) -> Path:
        path, is_patch = self._staged[written.name]
        with path.open("r+b") as file:
            file.truncate(written.size)
            if self._is_durable:
                os.fsync(file.fileno())
        if is_patch and _digest([found for _, found in _hashed_blocks(path)]) != written.digest:
            raise RunError(f"Something else has changed {self.folder / written.name} while the job ran.")
        return path

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            if folder != self.folder:
                self._make_folder(folder.parent)
                folder.unlink(missing_ok=True)  # the job has put a folder in place of a file
            folder.mkdir(parents=True)
            self._sync(folder.parent)

    def _sync(self, folder: Path) -> None:
        if self._is_durable:
            sync_folder(folder)
