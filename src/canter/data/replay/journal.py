"""Files of blocks. Each is written once and never changed, and of two that hold a block the later counts."""

import contextlib
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.data.replay.blocks import PENDING, Blocks
from canter.store.archive import open_archive, reporting, save_archive
from canter.store.errors import ArchiveError

KIND = "piece of a replay buffer"
FILE_BLOCKS = 4096
"""32 MiB, which is all that is ever held twice in memory."""
MOST_STORED = 1.5
"""The blocks in a checkpoint's files for each that still counts, beyond which the emptiest files are rewritten."""


class Piece(NamedTuple):
    """A file. Its name has a random part, since a run that falls back to an older checkpoint uses numbers again."""

    number: int
    name: str
    size: int
    blocks: int


class Journal:
    """The files that hold the arrays as they were last saved, oldest first."""

    def __init__(self, folder: Path, pieces: Iterable[Iterable[Any]] = (), last: int = 0) -> None:
        self.folder, self.pieces, self.last = folder, [Piece(*piece) for piece in pieces], last

    def write(self, arrays: Collection[Blocks]) -> None:
        """Writes the pending blocks. If that fails they stay pending, so the next save makes up for it."""
        live = np.zeros(self.last + 1, np.int64)
        for blocks in arrays:
            homes = blocks.ledger.homes[: blocks.ledger.extent]
            live += blocks.weight * np.bincount(homes.clip(0), minlength=len(live))
        pieces = [piece for piece in self.pieces if live[piece.number]]
        if retired := self._to_retire(pieces, live):
            for blocks in arrays:
                homes = blocks.ledger.homes[: blocks.ledger.extent]
                homes[np.isin(homes, [piece.number for piece in retired])] = PENDING
        self.pieces = [piece for piece in pieces if piece not in retired]
        for batch in _batches(arrays):
            self._write_piece(batch)

    def _to_retire(self, pieces: list[Piece], live: np.ndarray) -> set[Piece]:
        """The files whose blocks are written again, from memory, so that disk space and files stay bounded."""
        retired = {piece for piece in pieces if self._size_of(piece) != piece.size}
        excess = sum(piece.blocks - MOST_STORED * live[piece.number] for piece in pieces)
        for piece in sorted(pieces, key=lambda piece: live[piece.number] / piece.blocks):
            if excess > 0:
                retired.add(piece)
                excess -= piece.blocks - live[piece.number]
        alike = defaultdict(list)  # merging only files of about one size rewrites a block a few times at most
        for piece in pieces:
            if piece not in retired and 4 * live[piece.number] < FILE_BLOCKS:
                alike[(int(live[piece.number]).bit_length() + 1) // 2].append(piece)
        return retired.union(*(group for group in alike.values() if len(group) >= 4))

    def _size_of(self, piece: Piece) -> int | None:
        try:
            return (self.folder / piece.name).stat().st_size
        except FileNotFoundError:
            return None

    def _write_piece(self, batch: list[tuple[Blocks, np.ndarray]]) -> None:
        self.last += 1
        path = self.folder / f"buffer-{self.last:06d}-{secrets.token_hex(4)}.zip"
        checksums = [blocks.checksums(numbers) for blocks, numbers in batch]
        arrays = {blocks.ledger.key: [numbers, blocks.take(numbers)] for blocks, numbers in batch}
        save_archive(path, KIND, {"name": path.name, "arrays": arrays})
        count = sum(blocks.weight * len(numbers) for blocks, numbers in batch)
        self.pieces.append(Piece(self.last, path.name, path.stat().st_size, count))
        for (blocks, numbers), found in zip(batch, checksums):
            blocks.ledger.checksums[numbers], blocks.ledger.homes[numbers] = found, self.last

    def read(self, arrays: Iterable[Blocks] = ()) -> None:
        """Reads every file to its end, which checks it, and puts what it holds of these arrays in place."""
        by_key = {blocks.ledger.key: blocks for blocks in arrays}
        for piece in self.pieces:
            path = self.folder / piece.name
            if path.name != piece.name or not path.is_file():
                raise ArchiveError(f"Cannot load {path}: it is missing, and holds a part of the replay buffer")
            with open_archive(path, KIND) as archive:
                name, held = archive.read("name"), archive.read("arrays") if by_key else {}
                if not by_key:
                    archive.verify()
            with reporting(str(path)):
                if name != piece.name:
                    raise ArchiveError(f"it was written as {name}, and is not the file that the checkpoint needs")
                for key in held.keys() & by_key.keys():
                    by_key[key].put(*held[key])
                    by_key[key].ledger.homes[held[key][0]] = piece.number
            del held, archive  # before the next is read


def _batches(arrays: Iterable[Blocks]) -> Iterator[list[tuple[Blocks, np.ndarray]]]:
    """The pending blocks, a file's worth at a time."""
    batch, room = [], FILE_BLOCKS
    for blocks in arrays:
        numbers = np.flatnonzero(blocks.ledger.homes[: blocks.ledger.extent] == PENDING)
        while len(numbers):
            taken, numbers = np.split(numbers, [-(-room // blocks.weight)])
            batch.append((blocks, taken))
            if (room := room - blocks.weight * len(taken)) <= 0:
                yield batch
                batch, room = [], FILE_BLOCKS
    if batch:
        yield batch


def delete_others(folder: Path, names: Collection[str]) -> None:
    """Deletes the files of blocks that are not named."""
    for path in [path for path in folder.glob("buffer-*.zip") if path.name not in names]:
        with contextlib.suppress(OSError):  # on Windows, while a backup has it open; the next prune tries again
            path.unlink()
