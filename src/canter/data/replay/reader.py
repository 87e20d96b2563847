"""A buffer's present `Sampler`: when it has to be made again, and how Python calls it."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter import replay
from canter.data.replay.columns import column_of, flat_tensor
from canter.data.replay.following import FollowingRows
from canter.data.replay.priorities import PriorityTrees
from canter.data.replay.sampler import LookAhead, Sampler
from canter.data.replay.virtual import VirtualArray
from canter.data.samples import Transitions
from canter.replay.tree import leaves_of, map_leaves

ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
MASKS = ("action_masks", "next_action_masks")

_LARGEST_COMPILED_BATCH = 1 << 18
"""Bytes of observations. A program's results are copied out, which beyond this costs more than dispatch does."""
_CALLS_BEFORE_COMPILING = 32
_LONGEST_UPDATE = 8192
"""Beyond some length PyTorch shares a scatter between threads, and which of two writes lands last is left to chance."""

_sources = operator.attrgetter(*ARRAYS, *MASKS, "_priority_trees", "n_steps", "buffer_size")


class Reader:
    """Has programs of its own, so that they let go of the arrays when it does, and may always run eagerly instead."""

    def __init__(self, buffer: Any, n_steps: int | None) -> None:
        for name in ARRAYS + MASKS * buffer._keeps_masks:  # any of them may be the user's
            setattr(buffer, name, _usable(getattr(buffer, name), name, buffer.n_envs))
        self._sources = _sources(buffer)
        self._entries = _entries((buffer.observations, buffer.next_observations))
        for rows, next_rows in zip(leaves_of(buffer.observations), leaves_of(buffer.next_observations)):
            pools = [part.pool for part in (rows, next_rows) if isinstance(part, VirtualArray)]
            self._entries += [(vars(pool), "items", pool.items) for pool in pools]
            if isinstance(next_rows, FollowingRows):
                next_rows.observations = rows
        with torch.inference_mode(False):
            self.sampler = _sampler_of(buffer, n_steps)
        self.runtime = replay.Runtime("auto")
        self._row_bytes = sum(np.prod(leaf.shape[2:]) * leaf.itemsize for leaf in leaves_of(buffer.observations))
        self._calls: Counter[int] = Counter()
        self.derived: Any = None
        """What a subclass of the buffer has made from `sampler`, and needs only for as long as that lasts."""

    def is_current(self, buffer: Any) -> bool:
        for holder, key, value in self._entries:
            if holder[key] is not value:
                return False
        return all(map(operator.is_, _sources(buffer), self._sources))

    def _run(self, function: Callable[..., Any], *args: Any) -> Any:
        return self.runtime.step(function.__name__, function)(*args)

    def look_ahead(self, state: np.ndarray, indices: np.ndarray) -> Any:
        """A `LookAhead` of arrays."""
        return self._run(Sampler.look_ahead, self.sampler, state, indices)

    def gather(self, indices: np.ndarray, ahead: Any) -> Transitions:
        """Only copies, so it makes no difference to the result whether a program does it."""
        size = len(indices)
        self._calls[size] += 1
        pays = self._calls[size] > _CALLS_BEFORE_COMPILING and 0 < size * self._row_bytes <= _LARGEST_COMPILED_BATCH
        if pays and self.runtime.backend != "eager":
            return map_leaves(_as_tensor, self._run(_gather, self.sampler, indices, *ahead or ()))
        return _gather(self.sampler, *map(torch.from_numpy, (indices, *(ahead or ()))))

    def draw_by_priority(self, state: np.ndarray, uniforms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self._run(Sampler.draw_by_priority, self.sampler, state, uniforms)

    def update_priorities(self, state: np.ndarray, indices: np.ndarray, errors: np.ndarray) -> None:
        for start in range(0, len(indices), _LONGEST_UPDATE):
            part = slice(start, start + _LONGEST_UPDATE)
            self._run(Sampler.update_priorities, self.sampler, state, indices[part], errors[part])


def _gather(sampler: Sampler, indices: Tensor, *ahead: Tensor) -> Transitions:
    return sampler.gather(indices, LookAhead(*ahead) if ahead else None)


def _as_tensor(array: np.ndarray | None) -> Tensor | None:
    return None if array is None else torch.from_numpy(array)


def _sampler_of(buffer: Any, n_steps: int | None) -> Sampler:
    columns = {name: map_leaves(column_of, getattr(buffer, name)) for name in ARRAYS[:3]}
    columns |= {name: flat_tensor(getattr(buffer, name)).view(-1, 1) for name in ARRAYS[3:]}
    columns |= {name: column_of(getattr(buffer, name)) if buffer._keeps_masks else None for name in MASKS}
    trees: PriorityTrees | None = None if buffer._priority_trees is None else buffer._priority_trees.tensors()
    size = buffer.buffer_size * buffer.n_envs
    return Sampler(**columns, trees=trees, n_envs=buffer.n_envs, size=size, n_steps=n_steps)


def _usable(arrays: Any, name: str, n_envs: int) -> Any:
    """The same arrays, but for a copy of any that a tensor cannot share. Dicts stay the same objects."""
    if isinstance(arrays, dict):
        arrays.update({key: _usable(part, name, n_envs) for key, part in arrays.items()})
    elif isinstance(arrays, tuple):
        return tuple(_usable(part, name, n_envs) for part in arrays)
    elif not isinstance(arrays, VirtualArray):
        arrays = np.require(arrays, requirements=["C", "A", "W", "E"])
        if arrays.shape[1:2] != (n_envs,):
            raise ValueError(f"The replay buffer's {name} must be [time, {n_envs}, ...], not {arrays.shape}.")
    return arrays


def _entries(tree: Any) -> list[tuple[Any, Any, Any]]:
    """(dict, key, value) for everything inside a nested observation that can be replaced."""
    if isinstance(tree, dict):
        return [(tree, key, value) for key, value in tree.items()] + _entries(tuple(tree.values()))
    return [entry for part in tree for entry in _entries(part)] if isinstance(tree, tuple) else []
