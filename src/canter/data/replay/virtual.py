"""What stands in for an array of observations that is not stored as one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from canter.data.replay.pool import Pool


class VirtualArray(NDArrayOperatorsMixin, ABC):
    """Is indexed and assigned to like a NumPy array of [time, env, ...], and puts together only what is asked for.

    Where NumPy would give a view, this gives a read-only copy, so that an edit cannot be lost without an error.
    Anything else that an array can do is done on a copy of the whole.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, pool: Pool, slots: np.ndarray) -> None:
        self.shape, self.dtype, self.pool, self.slots = shape, dtype, pool, slots
        self.ndim, self.size = len(shape), math.prod(shape)

    @abstractmethod
    def _read(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        """The observations at these places, both of shape [count]."""

    @abstractmethod
    def write(self, row: int, values: np.ndarray) -> None:
        """Stores one row, which has this array's dtype and the shape [env, ...]."""

    @property
    def tables(self) -> tuple[np.ndarray, ...]:
        """All the tables of slots that refer to the pool."""
        return (self.slots,)

    def as_row(self, values: Any) -> np.ndarray:
        values = np.asarray(values, self.dtype)
        if values.shape == self.shape[1:]:
            return values
        row = np.empty(self.shape[1:], self.dtype)
        row[...] = values
        return row

    def _block(self, rows: np.ndarray) -> np.ndarray:
        n_envs = self.shape[1]
        block = self._read(rows.repeat(n_envs), np.tile(np.arange(n_envs), len(rows)))
        return block.reshape(len(rows), *self.shape[1:])

    def _narrowed(self, key: tuple[Any, ...]) -> tuple[np.ndarray, tuple[Any, ...]]:
        """The rows that `key` touches, and the key that means the same in a block of just those."""
        first: Any = key[0] if key else ...
        if isinstance(first, slice):
            return np.arange(*first.indices(len(self))), (slice(None), *key[1:])
        if _is_positions(first):
            rows, places = np.unique(_wrapped(first, len(self)), return_inverse=True)
            return rows, (places.reshape(np.shape(first))[()], *key[1:])
        return np.arange(len(self)), key

    def __getitem__(self, key: Any) -> Any:
        key = key if isinstance(key, tuple) else (key,)
        is_batch = len(key) >= 2 and _is_positions(key[0]) and _is_positions(key[1]) and np.ndim(key[0]) > 0
        if is_batch and all(part is ... or isinstance(part, slice) for part in key[2:]):
            rows, envs = np.broadcast_arrays(_wrapped(key[0], self.shape[0]), _wrapped(key[1], self.shape[1]))
            batch = self._read(rows.ravel(), envs.ravel()).reshape(rows.shape + self.shape[2:])
            return batch[(slice(None),) * rows.ndim + key[2:]]
        rows, key = self._narrowed(key)
        block = self._block(rows)
        block.flags.writeable = False
        return block[key]

    def __setitem__(self, key: Any, values: Any) -> None:
        self.pool.edits += 1
        if type(key) is int:
            self.write(range(len(self))[key], self.as_row(values))
            return
        rows, key = self._narrowed(key if isinstance(key, tuple) else (key,))
        block = self._block(rows)
        block[key] = values
        for row, edited in zip(rows.tolist(), block):
            self.write(row, edited)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("These observations are not stored as one array, so there is no view of them.")
        return np.array(self[:], dtype) if copy else np.asarray(self[:], dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(target, VirtualArray) for target in (*kwargs.get("out", ()), *inputs[: method == "at"])):
            raise TypeError("These observations are not stored as one array. Change them by assigning to an index.")
        return getattr(ufunc, method)(*[x[:] if isinstance(x, VirtualArray) else x for x in inputs], **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self[:], name)

    @property
    def nbytes(self) -> int:
        """The memory in use for this array beyond any that it shares with `observations`."""
        return self.slots.nbytes + len(self.pool.counts) * self.pool.items.shape[1]

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


def _is_positions(part: Any) -> bool:
    return not (part is None or part is ... or isinstance(part, slice)) and np.asarray(part).dtype.kind in "iu"


def _wrapped(positions: Any, size: int) -> np.ndarray:
    positions = np.asarray(positions, np.int64)
    if positions.size and not -size <= positions.min() <= positions.max() < size:
        raise IndexError(f"an index is out of bounds for an axis with size {size}")
    return positions % size
