"""A snapshot of everything that a recording depended on, which can be compared with the present in microseconds."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import pathlib
from collections.abc import Iterable
from itertools import chain, repeat
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor


class _Missing:
    def __repr__(self) -> str:
        return "<missing>"


MISSING: Any = _Missing()
IMMUTABLE = (
    *(type(None), type(...), type(NotImplemented), _Missing, bool, int, float, complex, str, bytes, range, slice),
    *(enum.Enum, pathlib.PurePath, np.generic, np.dtype),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size, torch.finfo, torch.iinfo),
)
_AUTOGRAD = ("requires_grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_shape = attrgetter("shape")


def _addresses(items: tuple[Any, ...]) -> bytes:
    """The identities of all the items at once. Comparing them one by one would take ten times as long."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


def _same(old: Any, new: Any) -> bool:
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if type(old) is tuple:
        return len(old) == len(new) and all(map(_same, old, new))
    return isinstance(old, IMMUTABLE) and repr(old) == repr(new)


def _array_state(array: np.ndarray) -> tuple[Any, ...]:
    return array.shape, array.dtype, array.tobytes()


class Guards:
    """Objects are compared by identity, and immutable ones by value when that fails."""

    def __init__(self) -> None:
        self._seen: set[tuple[int, Any]] = set()
        # Parallel lists, so that `map` can do the looking up.
        self._mappings: list[dict[Any, Any]] = []
        self._keys: list[Any] = []
        self._entries: list[Any] = []
        self._owners: list[Any] = []
        self._names: list[str] = []
        self._attributes: list[Any] = []
        self._containers: list[tuple[Any, list[Any]]] = []
        self._views: list[Iterable[Any]] = []
        self._items: list[Any] = []
        self._sized: list[Any] = []
        self._empty: list[Any] = []
        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []
        self._arrays: list[np.ndarray] = []
        self._measures: list[list[Any]] = [[], [], [], [], []]
        self._snapshot: tuple[Any, ...] = ()
        self._identities: bytes | None = None

    def _is_new(self, thing: Any, key: Any = MISSING) -> bool:
        if (id(thing), key) in self._seen:
            return False
        self._seen.add((id(thing), key))
        self._identities = None
        return True

    def entry(self, mapping: dict[Any, Any], key: Any) -> Any:
        """Watches one key of a dict, there or not, and returns its value."""
        value = dict.get(mapping, key, MISSING)
        if self._is_new(mapping, key):
            self._mappings.append(mapping)
            self._keys.append(key)
            self._entries.append(value)
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        """Watches an attribute that no code has to compute, and returns its value."""
        value = getattr(owner, name, MISSING)
        if self._is_new(owner, name):
            self._owners.append(owner)
            self._names.append(name)
            self._attributes.append(value)
        return value

    def contents(self, container: Any, *, values_only: bool = False) -> None:
        """Watches all that a dict, list, set or deque holds. `values_only` is cheaper, and misses a renamed key."""
        if not self._is_new(container):
            return
        is_mapping = hasattr(container, "values")
        self._containers.append((container, list(container.items() if is_mapping else container)))
        if not container:
            self._empty.append(container)
            return
        views = [container.values()] if is_mapping else []
        if not values_only:
            views.append(container)
            self._sized.append(container)
            self._measures[0].append(len(container))
        self._views += views
        self._items += chain(*views)

    def tensor(self, tensor: Tensor) -> None:
        if not self._is_new(tensor):
            return
        self._tensors.append(tensor)
        self._aliases.append(tensor.detach())  # while the old memory is kept, new memory cannot get its address
        for measures, value in zip(self._measures[1:], (tensor.data_ptr(), tensor.shape, tensor.stride())):
            measures.append(value)
        for name in _AUTOGRAD if tensor.requires_grad else _AUTOGRAD[:1]:
            self.attribute(tensor, name)

    def ignore_autograd(self) -> None:
        """Drops what matters only to a step that computes gradients."""
        rows = zip(self._owners, self._names, self._attributes)
        kept = [row for row in rows if not (isinstance(row[0], Tensor) and row[1] in _AUTOGRAD)]
        self._owners, self._names, self._attributes = ([row[column] for row in kept] for column in range(3))
        self._identities = None

    def array(self, array: np.ndarray) -> None:
        if self._is_new(array):
            self._arrays.append(array)
            self._measures[4].append(_array_state(array))

    def _measure(self) -> list[list[Any]]:
        tensors = self._tensors
        return [
            [*map(len, self._sized)],
            [*map(Tensor.data_ptr, tensors)],
            [*map(_shape, tensors)],
            [*map(Tensor.stride, tensors)],
            [*map(_array_state, self._arrays)],
        ]

    def hold(self) -> bool:
        if self._identities is None:
            self._snapshot = (*self._entries, *self._attributes, *self._items)
            self._identities = _addresses(self._snapshot)
        present = (
            *map(dict.get, self._mappings, self._keys, repeat(MISSING)),
            *map(getattr, self._owners, self._names, repeat(MISSING)),
            *chain.from_iterable(self._views),
        )
        identities = _addresses(present)
        if identities != self._identities:
            if not _same(self._snapshot, present):
                return False
            self._snapshot, self._identities = present, identities
        return not any(self._empty) and self._measure() == self._measures

    def first_change(self) -> tuple[str | None, str]:
        """Once the guards have failed: the attribute that changed, if it was one, and a description."""
        for mapping, key, old in zip(self._mappings, self._keys, self._entries):
            if not _same(old, dict.get(mapping, key, MISSING)):
                return str(key), f"`{key}`"
        for owner, name, old in zip(self._owners, self._names, self._attributes):
            if not _same(old, getattr(owner, name, MISSING)):
                return name, "a variable of an enclosing function" if name == "cell_contents" else f"`{name}`"
        for container, old in self._containers:
            if hasattr(container, "values"):
                before = dict(old)
                for key in before.keys() | container.keys():
                    if not _same(before.get(key, MISSING), container.get(key, MISSING)):
                        return (key, f"`{key}`") if isinstance(key, str) else (None, "the contents of a dict")
            elif not _same(tuple(old), tuple(container)):
                return None, f"the contents of a {type(container).__name__}"
        return None, "the memory of a tensor or an array"

    def roll_back(self) -> None:
        """Undoes what a recording did to Python state, before the step is run again from its start."""
        for mapping, key, old in zip(self._mappings, self._keys, self._entries):
            if old is MISSING:
                mapping.pop(key, None)
            else:
                mapping[key] = old
        for owner, name, old in zip(self._owners, self._names, self._attributes):
            if getattr(owner, name, MISSING) is not old:
                with contextlib.suppress(AttributeError, TypeError):
                    delattr(owner, name) if old is MISSING else setattr(owner, name, old)
        for container, old in self._containers:
            present = container.items() if hasattr(container, "values") else container
            if hasattr(container, "clear") and not _same(tuple(old), tuple(present)):
                container.clear()
                (container.update if hasattr(container, "update") else container.extend)(old)
        for tensor, alias in zip(self._tensors, self._aliases):
            if not tensor.is_set_to(alias):
                tensor.data = alias
        for array, (shape, dtype, data) in zip(self._arrays, self._measures[4]):
            if array.tobytes() != data and array.shape == shape:
                array[...] = np.frombuffer(data, dtype).reshape(shape)
