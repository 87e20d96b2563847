"""A buffer's arrays as tensors on the same memory, with time and env merged into one axis, and how each is read."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.replay.following import FollowingRows
from canter.data.replay.frames import Stacks

_COPIED_AS_THEY_ARE = frozenset(map(np.dtype, ("bool", "uint8", "int8", "int16", "int32", "int64", "f4", "f8")))
_LONG_ROW = 64


def flat_tensor(array: np.ndarray) -> Tensor:
    """[time, env, ...] as [time * env, ...]. The array must be contiguous."""
    return torch.from_numpy(array).flatten(0, 1)


def _words(rows: np.ndarray) -> Tensor:
    """[row, ...] as [row, word], in the widest integers that fit: copying those takes the fewest instructions."""
    raw = rows.reshape(len(rows), math.prod(rows.shape[1:])).view(np.uint8)
    size = next(size for size in (8, 4, 2, 1) if not (raw.shape[1] % size or raw.ctypes.data % size))
    return torch.from_numpy(raw.view(f"i{size}"))


@dataclass(frozen=True, eq=False)
class Column:
    rows: Tensor

    def take(self, indices: Tensor) -> Tensor:
        return self.rows.index_select(0, indices)


@dataclass(frozen=True, eq=False)
class _InWords(Column):
    dtype: torch.dtype
    shape: tuple[int, ...]

    def take(self, indices: Tensor) -> Tensor:
        return self.rows.index_select(0, indices).view(self.dtype).view(len(indices), *self.shape)


@dataclass(frozen=True, eq=False)
class _Following(_InWords):
    pool: Tensor
    slots: Tensor
    n_envs: int

    def take(self, indices: Tensor) -> Tensor:
        slots = self.slots.index_select(0, indices)
        following = self.rows.index_select(0, wrapped(indices + self.n_envs, len(self.rows)))
        words = torch.where(slots[:, None] > 0, self.pool.index_select(0, slots), following)
        return words.view(self.dtype).view(len(indices), *self.shape)


@dataclass(frozen=True, eq=False)
class _Stacked(_InWords):
    slots: Tensor
    split: tuple[int, int, int]

    def take(self, indices: Tensor) -> Tensor:
        before, frames, rest = self.split
        parts = self.rows.index_select(0, self.slots.index_select(0, indices).flatten()).view(self.dtype)
        return parts.view(len(indices), frames, before, rest).transpose(1, 2).reshape(len(indices), *self.shape)


def wrapped(indices: Tensor, size: int) -> Tensor:
    """Indices below `2 * size`, taken round a ring."""
    return torch.where(indices < size, indices, indices - size)


def column_of(array: Any) -> Column:
    """For a contiguous array of [time, env, ...], or what stands in for one."""
    dtype, shape = torch.from_numpy(np.empty(0, array.dtype)).dtype, array.shape[2:]
    if isinstance(array, Stacks):
        return _Stacked(_words(array.pool.items), dtype, shape, flat_tensor(array.slots), array.stack.split(shape))
    if isinstance(array, FollowingRows):
        rows = _words(array.observations.reshape(-1, *shape))
        pool = torch.from_numpy(array.pool.items.view(rows.numpy().dtype))
        return _Following(rows, dtype, shape, pool, flat_tensor(array.slots), array.shape[1])
    if array.dtype in _COPIED_AS_THEY_ARE and (array.itemsize >= 4 or math.prod(shape) < _LONG_ROW):
        return Column(flat_tensor(array))
    return _InWords(_words(array.reshape(-1, *shape)), dtype, shape)
