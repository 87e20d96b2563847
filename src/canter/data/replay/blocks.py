"""An array as numbered blocks, with a checksum of each as it was last saved and the file that holds it."""

import io
import pickle
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest  # 64 bits, since a run compares millions of changed blocks with their old selves

from canter.data.replay.infos import from_columns, to_columns
from canter.store.state import ResumeWarning, capture, passed_over, restore

BLOCK_BYTES = 8192
BLOCK_OBJECTS = 16
BLANK, PENDING = 0, -1
"""The home of a block that has never held anything, and of one that has to be written. Others are files' numbers."""


class Ledger:
    """What is on disk of one array. It does not keep the array alive, which the user may replace to make room.

    :ivar key: the array's name in the files. It changes with the shape or dtype, which leaves older blocks behind.
    :ivar array: a weak reference to the array that was last saved or restored.
    :ivar extent: how many blocks, from the first, have ever been in use. The others are not even read.
    :ivar is_edited: whether the array has been seen to change where `add` does not write.
    :ivar sweeps: how often old rows have been searched, each time other ones.
    """

    def __init__(self, key: str, array: np.ndarray, extent: int = 0, is_edited: bool = False, sweeps: int = 0) -> None:
        self.key, self.form = key, (array.shape, array.dtype)
        self.array: Callable[[], np.ndarray | None] = lambda: None
        self.extent, self.is_edited, self.sweeps = extent, is_edited, sweeps
        count = -(-array.size // BLOCK_OBJECTS if array.dtype == object else -array.nbytes // BLOCK_BYTES)
        self.checksums, self.homes = np.zeros(count, np.uint64), np.zeros(count, np.int32)

    def as_data(self) -> list[Any]:
        shape, dtype = self.form
        return [self.key, list(shape), None if dtype.hasobject else dtype, self.extent, self.is_edited, self.sweeps]


class Blocks(ABC):
    """An array and its ledger, for the length of one save or restore. A blank block's checksum is 0.

    :cvar length: the items of `flat` in a block.
    :cvar always_compared: how many blocks take no time worth saving: a few milliseconds.
    :cvar weight: how many blocks of bytes one counts as in a file.
    """

    length: int
    always_compared: int
    weight: int

    def __init__(self, array: np.ndarray, ledger: Ledger, folder: Path) -> None:
        self.array, self.ledger, self.folder = array, ledger, folder
        self._dense = np.ascontiguousarray(array)
        self.flat = self._dense.reshape(-1).view(object if array.dtype == object else np.uint8)

    @abstractmethod
    def checksums(self, numbers: np.ndarray) -> np.ndarray: ...

    @abstractmethod
    def _pack(self, items: np.ndarray) -> Any: ...

    @abstractmethod
    def _unpack(self, content: Any) -> np.ndarray: ...

    @abstractmethod
    def _blanks(self, count: int) -> Any: ...

    def holding(self, rows: np.ndarray) -> np.ndarray:
        """The blocks in which these rows lie, in order."""
        width = len(self.flat) // len(self.array)
        firsts, lasts = rows * width // self.length, ((rows + 1) * width - 1) // self.length
        held = np.zeros(len(self.ledger.homes), bool)
        for offset in range(int((lasts - firsts).max(initial=-1)) + 1):
            held[np.minimum(firsts + offset, lasts)] = True
        return np.flatnonzero(held)

    def reach(self, rows: int | None) -> None:
        """Notes that this many rows, or all, have been in use."""
        items = len(self.flat) if rows is None else len(self.flat) // len(self.array) * min(rows, len(self.array))
        self.ledger.extent = max(self.ledger.extent, -(-items // self.length))

    def compare(self, numbers: np.ndarray | None = None) -> bool:
        """Marks which of these blocks, or of all, are to be written, and says whether any was not marked yet."""
        ledger = self.ledger
        numbers = np.arange(ledger.extent) if numbers is None else numbers[numbers < ledger.extent]
        numbers = numbers[ledger.homes[numbers] != PENDING]
        changed = numbers[self.checksums(numbers) != ledger.checksums[numbers]]
        ledger.homes[changed] = PENDING
        return bool(len(changed))

    def take(self, numbers: np.ndarray) -> Any:
        """What a file holds of these blocks."""
        return self._pack(np.concatenate([self.flat[span] for span in self._spans(numbers)]))

    def put(self, numbers: np.ndarray, content: Any) -> None:
        if not (0 <= numbers[0] <= numbers[-1] < self.ledger.extent and (np.diff(numbers) > 0).all()):
            raise ValueError(f"the blocks of {self.ledger.key} are out of range")
        items, start = self._unpack(content), 0
        for span in self._spans(numbers):
            self.flat[span] = items[start : (start := start + span.stop - span.start)]
        if start != len(items):
            raise ValueError(f"there is more of {self.ledger.key} than its blocks hold")

    def settle(self) -> None:
        """Ends a restore: blanks what no file has given, with no write to a page that is blank already."""
        ledger = self.ledger
        ledger.checksums[: ledger.extent] = self.checksums(np.arange(ledger.extent))
        stale = np.flatnonzero((ledger.homes[: ledger.extent] == BLANK) & (ledger.checksums[: ledger.extent] != 0))
        for span in self._spans(stale):
            self.flat[span] = self._blanks(span.stop - span.start)
        ledger.checksums[stale] = 0
        if not self.array.flags.c_contiguous:
            self.array[...] = self._dense

    def _spans(self, numbers: np.ndarray) -> Iterator[slice]:
        """The runs of neighbouring blocks."""
        firsts = numbers[np.diff(numbers, prepend=-2) != 1].tolist()
        lasts = numbers[np.diff(numbers, append=-2) != 1].tolist()
        for first, last in zip(firsts, lasts):
            yield slice(first * self.length, min((last + 1) * self.length, len(self.flat)))


class _Bytes(Blocks):
    length, always_compared, weight = BLOCK_BYTES, 4096, 1

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        raw, length = self.flat.data, self.length
        found = (xxh3_64_intdigest(raw[start : start + length]) for start in (numbers * length).tolist())
        whole, last = (np.uint64(xxh3_64_intdigest(bytes(size))) for size in (length, len(raw) % length))
        return np.fromiter(found, np.uint64, len(numbers)) ^ np.where(numbers < len(raw) // length, whole, last)

    def _pack(self, items: np.ndarray) -> Any:
        return items

    def _unpack(self, content: Any) -> np.ndarray:
        return content

    def _blanks(self, count: int) -> Any:
        return 0


class _Infos(Blocks):
    length, always_compared, weight = BLOCK_OBJECTS, 256, 8

    def checksums(self, numbers: np.ndarray) -> np.ndarray:
        blocks = (self.flat[start : start + self.length] for start in (numbers * self.length).tolist())
        return np.fromiter(map(_checksum_of_objects, blocks), np.uint64, len(numbers))

    def _pack(self, items: np.ndarray) -> Any:
        return to_columns(items.tolist(), lambda odd: [len(odd), capture(dict(enumerate(odd)), self.folder)])

    def _unpack(self, content: Any) -> np.ndarray:
        return np.fromiter(from_columns(content, self._restored), object)

    def _restored(self, wrapped: Any) -> list[Any]:
        found: dict[int, Any] = {}
        count, state = wrapped
        restore(found, state, self.folder)
        if lost := passed_over(state):
            message = f"The replay buffer's infos held {', '.join(lost)}, which a checkpoint cannot: None stands in."
            warnings.warn(message, ResumeWarning, stacklevel=2)
        return [found.get(number) for number in range(min(count, len(self.flat)))]

    def _blanks(self, count: int) -> Any:
        return [{} for _ in range(count)]


def _checksum_of_objects(block: np.ndarray) -> int:
    """The pickle is only a quick way to see inside them, and is never stored."""
    items = block.tolist()
    if all(type(item) is dict and not item for item in items):
        return 0
    pickler = pickle.Pickler(stream := io.BytesIO(), 5)
    pickler.fast = True  # so that equal values give equal bytes, whether or not they are one object
    try:
        pickler.dump(items)
    except Exception:
        return hash(repr(items)) % 2**64
    return xxh3_64_intdigest(stream.getbuffer())


def blocks_of(array: np.ndarray, ledger: Ledger, folder: Path) -> Blocks:
    return (_Infos if array.dtype == object else _Bytes)(array, ledger, folder)
