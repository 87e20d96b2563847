"""Stacks of frames, with each frame stored once."""

import math
from typing import Any, NamedTuple

import numpy as np

from canter.data.replay.pool import Pool, spare_slots
from canter.data.replay.virtual import VirtualArray


class FrameStack(NamedTuple):
    """An observation is `frames` equal parts along `axis`, oldest first."""

    frames: int
    axis: int = 0

    def split(self, shape: tuple[int, ...]) -> tuple[int, int, int]:
        """The shape of one observation as [what comes before the axis, frame, the rest]."""
        if not (self.frames >= 1 and -len(shape) <= self.axis < len(shape)) or shape[self.axis] % self.frames:
            raise ValueError(f"Observations of shape {shape} are not {self.frames} frames along axis {self.axis}.")
        axis = self.axis % len(shape)
        return math.prod(shape[:axis]), self.frames, math.prod(shape[axis:]) // self.frames


class _Splitter:
    """Gives the bytes of a row in the order [env, frame, ...].

    Frames that were stacked on the last axis are interleaved, and separating them is most of the cost of `add`. A
    step's observation is usually the last one's next, so the last answer is kept, with the bytes that it came from.
    """

    def __init__(self, split: tuple[int, int, int]) -> None:
        self.split = split
        self._last: tuple[Any, bytes] = None, b""

    def __call__(self, values: np.ndarray) -> bytes:
        if self.split[0] == 1 and values.flags.c_contiguous:
            return values.tobytes()
        source = values.strides, values.ravel("K").tobytes()
        if source != self._last[0]:
            self._last = source, np.ascontiguousarray(values.reshape(-1, *self.split).swapaxes(1, 2)).tobytes()
        return self._last[1]


class Stacks(VirtualArray):
    """A frame is shared only if its bytes equal those of a stored one, so this is exact whatever is written.

    :ivar slots: where each frame lies in the pool, int32 [time, env, frame].
    """

    def __init__(
        self,
        shape: tuple[int, ...],
        dtype: np.dtype,
        stack: FrameStack,
        pool: Pool,
        tables: tuple[np.ndarray, np.ndarray],
        is_next: bool,
        splitter: _Splitter,
    ) -> None:
        super().__init__(shape, dtype, pool, tables[is_next])
        self.stack, self.is_next = stack, is_next
        self._other_slots, self._splitter = tables[not is_next], splitter

    def _read(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        before, frames, rest = self._splitter.split
        parts = self.pool.items[self.slots[rows, envs]].view(self.dtype).reshape(len(rows), frames, before, rest)
        return parts.swapaxes(1, 2).reshape(len(rows), *self.shape[2:])

    def write(self, row: int, values: np.ndarray) -> None:
        if self.is_next:  # all but its newest frame should be in the observation
            likely = [[*slots[1:], 0] for slots in self._other_slots[row].tolist()]
        else:
            likely = self._other_slots[row - 1].tolist()
        pool, data = self.pool, self._splitter(values)
        width, start, chosen = pool.items.shape[1], 0, []
        for guesses in likely:
            previous = 0
            for guess in guesses:
                for slot in (guess, previous, 0):  # a new episode is padded with copies of one frame, or with zeros
                    if data.startswith(pool.items[slot], start):
                        pool.counts[slot] += 1
                        break
                else:
                    slot = pool.put(np.frombuffer(data, np.uint8, width, start))
                chosen.append(slot)
                previous, start = slot, start + width
        slots = self.slots[row].reshape(-1)
        pool.release(slots.tolist())
        slots[:] = chosen

    @property
    def tables(self) -> tuple[np.ndarray, ...]:
        return (self._other_slots, self.slots) if self.is_next else (self.slots, self._other_slots)

    @property
    def nbytes(self) -> int:
        return self.slots.nbytes if self.is_next else super().nbytes


def pool_shape(shape: tuple[int, ...], dtype: np.dtype, stack: FrameStack) -> tuple[int, int]:
    """The slots to reserve for observations of [time, env, ...], and the bytes in each."""
    before, frames, rest = stack.split(shape[2:])
    steps, width = shape[0] * shape[1], before * rest * dtype.itemsize
    return 1 + steps + 2 * frames * shape[1] + spare_slots(steps, width, (2 * frames - 1) * steps), width


def make_stacks(
    shape: tuple[int, ...], dtype: np.dtype, stack: FrameStack, pool: Pool, tables: tuple[np.ndarray, np.ndarray]
) -> tuple[Stacks, Stacks]:
    """The observations and the next observations that these two tables of slots describe."""
    splitter = _Splitter(stack.split(shape[2:]))
    first, second = (Stacks(shape, dtype, stack, pool, tables, is_next, splitter) for is_next in (False, True))
    return first, second
