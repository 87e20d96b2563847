"""Finding the blocks of a buffer that have changed since it was saved, without reading all of a large one."""

import time
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.replay.anatomy import Anatomy
from canter.data.replay.blocks import Blocks
from canter.data.replay.buffer import ReplayBuffer

_KNOWN_ADDS = ("canter.", "stable_baselines3.")


class Cursor:
    """How far a buffer has been written. Nothing is kept up for this at each step that was not kept up anyway.

    :ivar added: the calls of `add`, which only canter's buffers count.
    :ivar is_known: whether `add` is one that writes nowhere but at `pos`.
    """

    def __init__(self, buffer: Any, anatomy: Anatomy) -> None:
        self._buffer = weakref.ref(buffer)
        self.edits = {name: pool.edits for name, (pool, _) in anatomy.pools.items()}
        self.added = buffer._added if isinstance(buffer, ReplayBuffer) else None
        self.rows, self.pos = (getattr(buffer, name, 0) for name in ("buffer_size", "pos"))
        self.full = getattr(buffer, "full", True)
        add = getattr(getattr(buffer, "add", None), "__func__", None)
        self.is_known = getattr(add, "__globals__", {}).get("__name__", "").startswith(_KNOWN_ADDS)

    def reach(self) -> int | None:
        """The rows that can have been written, or None for any."""
        return None if self.full or not (self.is_known or self.added) else max(self.pos, self.added or 0) + 1

    def rows_since(self, earlier: "Cursor | None") -> np.ndarray | None:
        """The rows that `add` has written, with one more on either side. None if there is no telling."""
        if earlier is None or earlier._buffer() is not self._buffer() or earlier.rows != self.rows:
            return None
        if not (self.is_known and earlier.is_known) or earlier.full > self.full:
            return None
        moved = (self.pos - earlier.pos) % self.rows
        if self.added is not None and earlier.added is not None and self.added - earlier.added != moved:
            return None  # a whole lap, a reset, or a `pos` that was assigned
        return np.arange(earlier.pos - 1, earlier.pos + moved + 1) % self.rows


def note_reach(arrays: Mapping[str, Blocks], anatomy: Anatomy, cursor: Cursor) -> None:
    for name, blocks in arrays.items():
        if name in anatomy.pools:
            blocks.reach(len(anatomy.pools[name][0].counts))
        else:
            is_large = len(blocks.ledger.homes) > blocks.always_compared
            blocks.reach(cursor.reach() if is_large and _is_ring(name, blocks, anatomy, cursor) else None)


def _is_ring(name: str, blocks: Blocks, anatomy: Anatomy, cursor: Cursor) -> bool:
    return name in anatomy.by_row and len(blocks.array) == cursor.rows


def mark_changes(
    arrays: Mapping[str, Blocks], anatomy: Anatomy, cursor: Cursor, earlier: Cursor | None, seconds: float
) -> None:
    """Compares everything but frames, whose edits are counted, and the old rows of large arrays.

    :param seconds: how long to go on looking at those.
    """
    note_reach(arrays, anatomy, cursor)
    rows, rings = cursor.rows_since(earlier), []
    for name, blocks in arrays.items():
        if rows is None or earlier is None or blocks.ledger.array() is not blocks.array:
            blocks.compare()
        elif name in anatomy.pools and cursor.edits[name] == earlier.edits.get(name):
            slots = [anatomy.arrays[table][rows].ravel() for table in anatomy.pools[name][1]]
            blocks.compare(blocks.holding(np.concatenate(slots).astype(np.int64)))
        elif _is_ring(name, blocks, anatomy, cursor):
            blocks.compare(blocks.holding(rows))
            rings.append(blocks)
        else:
            blocks.compare()
    if rows is None or not rings:
        return
    deadline, found = time.monotonic() + seconds, False
    for done, blocks in enumerate(sorted(rings, key=lambda blocks: blocks.ledger.extent)):
        found |= _has_edits(blocks, int(rows[0]), (deadline - time.monotonic()) / (len(rings) - done))
    if cursor.added is None and found:  # it may have been a whole lap or a reset, which nothing counts here
        for blocks in rings:
            blocks.reach(None)
            blocks.compare()


def _has_edits(blocks: Blocks, newest: int, seconds: float) -> bool:
    """Looks in old rows. Where there has been one edit there will be more, so from then on it looks at all."""
    ledger, deadline = blocks.ledger, time.monotonic() + seconds
    if ledger.is_edited:
        return blocks.compare()
    # The likeliest places: an edit of the episode that was in progress at the last save, and a reset.
    last, few = int(blocks.holding(np.array([newest]))[-1]), blocks.always_compared // 8
    found = blocks.compare(np.unique(np.r_[:few, last - few : last + 1] % len(ledger.homes)))
    stride = -(-ledger.extent // blocks.always_compared)  # spread out, so that an edit of many rows is found at once
    for _ in range(stride):
        ledger.sweeps += 1
        found = found or blocks.compare(np.arange(ledger.sweeps % stride, ledger.extent, stride))
        if found or time.monotonic() >= deadline:
            break
    if found:
        ledger.is_edited = True
        blocks.compare()
    return found
