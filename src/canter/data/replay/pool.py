"""Memory for pieces of observations that several steps share, or that only some steps need."""

import ctypes
import mmap
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np

from canter import replay
from canter.data.memory import allocating, reserve

SPARE_SHARE = 0.1
"""Room for one more item every ten steps, which is what episodes of that length need."""
SPARE_BYTES = 32 << 20
"""Or this much, if it is more. Pages that are never written take no memory."""


def spare_slots(steps: int, width: int, most: int) -> int:
    """How many items of `width` bytes to reserve for the ends of episodes, of the `most` that there can be."""
    return min(most, max(int(steps * SPARE_SHARE), SPARE_BYTES // max(width, 1)))


class Pool:
    """Rows of bytes, each kept for as long as something refers to it. Slot 0 is always zeros.

    Freed slots are used again first, so the memory taken is that of the most items ever held at once.

    :ivar items: uint8 [slot, byte]. It is replaced by a larger array when it runs out.
    :ivar counts: the references to each slot that has ever been used.
    :ivar edits: how often rows have been assigned to, other than by `add`.
    """

    edits = 0

    def __init__(self, items: np.ndarray) -> None:
        self.items = items
        self.counts = [1]
        self._free: list[int] = []

    def put(self, item: np.ndarray) -> int:
        """Stores a row of bytes, with one reference."""
        if self._free:
            slot = self._free.pop()
        else:
            slot = len(self.counts)
            if slot == len(self.items):
                self._grow()
            self.counts.append(0)
        self.items[slot] = item
        self.counts[slot] = 1
        return slot

    def _grow(self) -> None:
        old = self.items
        what = "the replay buffer's store of observations to grow, as fewer of them repeat than it has room for"
        options = "Lower buffer_size, or check that consecutive observations share frames as frame_stack says"
        with allocating(what, old.nbytes, options, "more while it moves"):
            larger = reserve((len(old) + len(old) // 2 + 1, old.shape[1]), np.uint8)
        replay.unseal()  # whoever keeps a sampler for as long as a seal lasts must ask for it again
        larger[: len(old)] = old
        self.items = larger
        _give_back(old)

    def release(self, slots: Iterable[int]) -> None:
        counts = self.counts
        for slot in slots:
            if slot:
                counts[slot] -= 1
                if not counts[slot]:
                    self._free.append(slot)

    def recount(self, *tables: np.ndarray) -> None:
        """Works out the references from all the tables of slots that there are."""
        slots = np.concatenate([[0], *(table.ravel() for table in tables)])
        if slots.min() < 0 or slots.max() >= len(self.items):
            raise ValueError("a step refers to a frame that is not stored")
        counts = np.bincount(slots)
        self.counts, self._free = counts.tolist(), np.flatnonzero(counts == 0).tolist()

    def bookkeeping(self) -> dict[str, Any]:
        """What the tables of slots do not tell, for `resume`."""
        return {"used": len(self.counts), "free": np.array(self._free, np.int32)}

    def resume(self, tables: list[np.ndarray], used: int, free: np.ndarray) -> None:
        """`recount`, after which slots are given out in the same order as they would have been."""
        self.recount(*tables)
        self.counts += [0] * (min(used, len(self.items)) - len(self.counts))
        if sorted(free.tolist()) != [slot for slot, count in enumerate(self.counts) if not count]:
            raise ValueError("the frames that are free are not those that no step refers to")
        self._free = free.tolist()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"items": self.items[: len(self.counts)], "capacity": len(self.items)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.items = np.zeros((vars(self).pop("capacity"), state["items"].shape[1]), np.uint8)
        self.items[: len(self.counts)] = state["items"]


def _give_back(unwanted: np.ndarray) -> None:
    """Frees an array's pages now, where that is possible: a program that is no longer used may keep the array alive."""
    start = -(-unwanted.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
    length = (unwanted.ctypes.data + unwanted.nbytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if sys.platform == "linux" and length > 0:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
