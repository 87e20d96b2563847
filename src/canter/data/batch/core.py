"""The `Batch` class."""

from __future__ import annotations

import operator
import pprint
import warnings
from collections.abc import Callable, ItemsView, Iterable, Iterator, KeysView, Mapping, Sequence, ValuesView
from functools import partial
from typing import Any, Literal, overload

import numpy as np
import torch

from canter.data.batch import equality, joining, leaves, nulls, parsing, tree, writing
from canter.data.batch.tree import IndexType, Node


class Batch(Node):
    """Named arrays, tensors and nested batches that share a first axis, with the interface of Tianshou 1.1's.

    `batch.obs` and `batch["obs"]` give one value; any other index is applied to every value.

    :param batch_dict: a dict or batch, or a sequence of them with one for each row
    :param copy: copy the data, where otherwise numeric arrays, tensors and nested batches are shared
    :param kwargs: more keys, which win over those of `batch_dict`
    """

    def __init__(
        self,
        batch_dict: Mapping[str, Any] | Batch | Sequence[Mapping[str, Any] | Batch] | np.ndarray | None = None,
        copy: bool = False,
        **kwargs: Any,
    ) -> None:
        if isinstance(batch_dict, parsing.RECORDS):
            _store(self, batch_dict)
        elif parsing.is_rows(batch_dict):
            _replace(self, parsing.parse_rows(batch_dict, Batch))
        elif batch_dict is not None and not (isinstance(batch_dict, (list, tuple, np.ndarray)) and not len(batch_dict)):
            raise TypeError(
                f"a Batch is made from a dict, a Batch or a sequence of them, which this {type(batch_dict).__name__} "
                "is not; give the data a key, as in Batch(obs=data)"
            )
        if kwargs:
            _store(self, kwargs)
        if copy:
            _replace(self, tree.rebuild(_settled(self), leaves.copied))

    # As a dict

    def __getattr__(self, key: str) -> Any:
        raise AttributeError(
            f"{type(self).__name__!r} object has no attribute {key!r}; its keys are {list(vars(self))}"
        )

    def __setattr__(self, key: str, value: Any) -> None:
        _store(self, {key: value})

    def __contains__(self, key: object) -> bool:
        return key in vars(self)

    def get_keys(self) -> KeysView[str]:
        return vars(self).keys()

    keys = get_keys

    def values(self) -> ValuesView[Any]:
        return vars(self).values()

    def items(self) -> ItemsView[str, Any]:
        return vars(self).items()

    def get(self, key: str, default: Any = None) -> Any:
        return vars(self).get(key, default)

    def pop(self, key: str, default: Any = None) -> Any:
        """Removes a key and returns its value. An absent key is no error."""
        return vars(self).pop(key, default)

    def popitem(self) -> tuple[str, Any]:
        return vars(self).popitem()

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            _store(self, {key: default})
        return self[key]

    def clear(self) -> None:
        vars(self).clear()

    def copy(self) -> Batch:
        """A new batch of the same values."""
        return tree.node_of(type(self), vars(self))

    def update(self, batch: Mapping[str, Any] | Batch | None = None, **kwargs: Any) -> None:
        """Adds keys or replaces their values. A nested batch is replaced whole."""
        _store(self, {**(vars(batch) if isinstance(batch, Node) else {} if batch is None else batch), **kwargs})

    def to_dict(self, recursive: bool = True) -> dict[str, Any]:
        """A dict of the same values, in which nested batches are dicts too if `recursive`."""
        return tree.as_dict(self) if recursive else dict(vars(self))

    def to_list_of_dicts(self) -> list[dict[str, Any]]:
        """One nested dict for each row."""
        return [tree.as_dict(row) for row in self]

    def replace_empty_batches_by_none(self) -> None:
        """Sets each reserved key, at any level, to None."""
        for path, holder, value in list(tree.walk(self)):
            if tree.is_reserved(value):
                vars(holder)[path[-1]] = None

    # As an array

    def __len__(self) -> int:
        """The rows that every value has: 0 if there is no value, and a `TypeError` if one is a scalar."""
        return joining.length(self)

    @property
    def shape(self) -> list[int]:
        """The smallest size along each axis that every value has."""
        ends = (value for _, _, value in tree.walk(self) if not isinstance(value, Node) or tree.is_reserved(value))
        shapes = [value.shape if isinstance(value, (np.ndarray, torch.Tensor)) else () for value in ends]
        return [min(sizes) for sizes in zip(*shapes)]

    def __iter__(self) -> Iterator[Batch]:
        for row in range(len(self)):
            yield self[row]

    @overload
    def __getitem__(self, index: str) -> Any: ...  # type: ignore[overload-overlap]
    @overload
    def __getitem__(self, index: IndexType) -> Batch: ...
    def __getitem__(self, index: str | IndexType) -> Any:
        if isinstance(index, str):
            return vars(self)[index]
        if not vars(self):
            raise IndexError("an empty Batch has no rows to index")
        return tree.rebuild(self, partial(leaves.select, index))

    def __setitem__(self, index: str | IndexType, value: Any) -> None:
        """Sets a key, or writes a batch or dict into some rows. Keys that it lacks become 0 or None in those rows."""
        if isinstance(index, str):
            _store(self, {index: value})
        else:
            writing.write_all(writing.assignments(self, parsing.parse(value, Batch, ())), index)

    def set_array_at_key(
        self, arr: np.ndarray, key: str, index: IndexType | None = None, default_value: float | None = None
    ) -> None:
        """Sets a key to an array as long as the batch, or sets its rows at `index`.

        If the key is new, its other rows hold `default_value`, in the dtype of `arr`.
        """
        if index is None:
            if len(arr) != len(self):
                raise ValueError(
                    f"{len(arr)} rows for {key!r} do not match the batch's {len(self)}; say which by index"
                )
            self[key] = arr
            return
        target = self[key] if key in self else _column_of(default_value, arr, len(self))
        if isinstance(target, Node):
            raise ValueError(f"key {key!r} holds a nested batch, whose rows cannot be set from one array")
        writing.write_all([writing.Write((key,), target, arr)], index)
        if key not in self:
            self[key] = target

    def split(self, size: int, shuffle: bool = True, merge_last: bool = False) -> Iterator[Batch]:
        """Yields copies of the rows, `size` at a time, or all at once for -1.

        :param shuffle: take the rows in an order drawn from NumPy's global generator
        :param merge_last: add a short last piece to the one before it
        """
        total = len(self)
        if size < 1 and size != -1:
            raise AssertionError(f"the size of a piece must be at least 1, or -1 for the whole batch, not {size}")
        step = max(total, 1) if size == -1 else size
        starts = list(range(0, total, step))
        if merge_last and total % step and total > step:
            starts.pop()
        order = np.random.permutation(total) if shuffle else np.arange(total)
        for start, stop in zip(starts, [*starts[1:], total]):
            yield self[order[start:stop]]

    def empty_(self, index: IndexType | None = None) -> Batch:
        """Sets numbers to 0 and objects to None, everywhere or at `index`, and returns this batch."""
        writing.blank_out(self, ... if index is None else index)
        return self

    @staticmethod
    def empty(batch: Batch, index: IndexType | None = None) -> Batch:
        """A copy of `batch` after `empty_`."""
        return Batch.empty_(tree.rebuild(_settled(batch), leaves.copied), index)

    # Joining

    def cat_(self, batches: Mapping[str, Any] | Batch | Iterable[Mapping[str, Any] | Batch]) -> None:
        """Appends the rows of one batch or of several. Each call copies all the rows."""
        listed = [batches] if isinstance(batches, parsing.RECORDS) else batches
        others = [batch for batch in _as_batches(listed, "concatenate") if vars(batch)]
        joining.check_same_keys([self, *others] if len(self) else others)
        if others:
            _replace(self, joining.cat([self, *others] if vars(self) else others, Batch))

    @staticmethod
    def cat(batches: Iterable[Mapping[str, Any] | Batch]) -> Batch:
        """Joins batches with the same keys along their first axis. Rows of a reserved key become 0 or None."""
        result = Batch()
        result.cat_(batches)
        return result

    def stack_(self, batches: Iterable[Mapping[str, Any] | Batch], axis: int = 0) -> None:
        """Becomes the `stack` of itself and `batches`."""
        given = _as_batches(batches, "stack")
        others = [batch for batch in given if vars(batch)]
        if not others:
            return
        if len(others) < len(given):
            message = "stack leaves out batches with no keys, so later rows move up; Batch(rows) keeps a row for each"
            warnings.warn(message, stacklevel=2)
        _replace(self, joining.stack([self, *others] if vars(self) else others, Batch, axis))

    @staticmethod
    def stack(batches: Iterable[Mapping[str, Any] | Batch], axis: int = 0) -> Batch:
        """Joins batches along a new axis. On axis 0 their keys may differ, and what one lacks becomes 0 or None."""
        result = Batch()
        result.stack_(batches, axis)
        return result

    # Arithmetic keeps each array's dtype, as NumPy's in-place operators do.

    def __add__(self, other: Batch | complex | np.number) -> Batch:
        return _calculate(_settled(self), operator.iadd, other)

    def __mul__(self, value: complex | np.number) -> Batch:
        return _calculate(_settled(self), operator.imul, value)

    def __truediv__(self, value: complex | np.number) -> Batch:
        return _calculate(_settled(self), operator.itruediv, value)

    def __iadd__(self, other: Batch | complex | np.number) -> Batch:
        writing.overwrite(self, _calculate(self, operator.iadd, other))
        return self

    def __imul__(self, value: complex | np.number) -> Batch:
        writing.overwrite(self, _calculate(self, operator.imul, value))
        return self

    def __itruediv__(self, value: complex | np.number) -> Batch:
        writing.overwrite(self, _calculate(self, operator.itruediv, value))
        return self

    # Every value at once

    @overload
    def apply_values_transform(self, values_transform: Callable, inplace: Literal[False] = False) -> Batch: ...
    @overload
    def apply_values_transform(self, values_transform: Callable, inplace: Literal[True]) -> None: ...
    def apply_values_transform(self, values_transform: Callable, inplace: bool = False) -> Batch | None:
        """Passes each value that is not a batch, at any level, through a function, into a new batch or this one."""
        result = tree.rebuild(self, lambda value: parsing.parse(values_transform(value), Batch, ()), faults=())
        if not inplace:
            return result
        _replace(self, result)
        return None

    def to_numpy(self) -> Batch:
        """A copy in which tensors are arrays."""
        return tree.rebuild(_settled(self), lambda value: leaves.copied(leaves.as_numpy(value)))

    def to_numpy_(self) -> None:
        """Turns tensors into arrays, which share the memory of those on the CPU."""
        _replace(self, tree.rebuild(_settled(self), leaves.as_numpy))

    def to_torch(self, dtype: torch.dtype | None = None, device: leaves.Device = "cpu") -> Batch:
        """A copy after `to_torch_`."""
        result = tree.rebuild(_settled(self), leaves.copied)
        Batch.to_torch_(result, dtype, device)
        return result

    def to_torch_(self, dtype: torch.dtype | None = None, device: leaves.Device = "cpu") -> None:
        """Turns arrays into tensors on `device`. As in Tianshou, `dtype` casts only what was a tensor already."""

        def convert(value: Any) -> Any:
            return leaves.as_tensor(value, None if isinstance(value, np.ndarray) else dtype, device)

        _replace(self, tree.rebuild(_settled(self), convert))
        kept = [path for path, _, value in tree.leaves(self) if dtype and getattr(value, "dtype", dtype) != dtype]
        if kept:
            warnings.warn(
                f"as in Tianshou 1.1, the arrays at {', '.join(map(tree.name, kept))} keep their dtype on becoming "
                f"tensors; batch.to_torch().to_torch({dtype}) casts them too",
                stacklevel=2,
            )

    def isnull(self) -> Batch:
        """A batch of boolean arrays that mark None, NaN and NaT."""
        return tree.rebuild(self, nulls.null_mask)

    def hasnull(self) -> bool:
        return any(nulls.null_mask(value).any() for _, _, value in tree.leaves(self))

    def dropnull(self) -> Batch:
        """A copy of the rows in which nothing is missing, under any key. If there are none, it has no keys."""
        return nulls.without_null_rows(self)

    # As an object

    def __eq__(self, other: object) -> bool:
        """The same keys in any order, with the same dtypes, shapes and elements, whether in arrays or tensors."""
        return isinstance(other, Batch) and equality.same_nodes(_settled(self), _settled(other))

    def __getstate__(self) -> dict[str, Any]:
        return vars(_settled(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        return _describe(self, ())


def _store(batch: Batch, record: Any) -> None:
    parsed = parsing.parse_record(record, Batch)
    for key, value in vars(parsed).items():
        if isinstance(value, Node):
            tree.check_nesting(value, (key,), inside=batch)
    _replace(batch, parsed)


def _settled(batch: Batch) -> Batch:
    return parsing.settle(batch, Batch)


def _replace(batch: Batch, source: Node) -> None:
    vars(batch).update(vars(source))


def _as_batches(items: Iterable[Any], action: str) -> list[Node]:
    batches = []
    for item in items:
        if not isinstance(item, parsing.RECORDS):
            raise ValueError(f"cannot {action} a {type(item).__name__}: give a sequence of batches or dicts")
        batches.append(item if isinstance(item, Node) else parsing.parse_record(item, Batch))
    return batches


def _calculate(batch: Batch, operation: writing.Operator, other: Any) -> Batch:
    if not leaves.is_number(other):
        if operation is not operator.iadd:
            raise AssertionError(f"a Batch is multiplied or divided only by a number, not a {type(other).__name__}")
        if not isinstance(other, Batch):
            raise TypeError(f"only a number or a Batch can be added to a Batch, not a {type(other).__name__}")
    return writing.calculate(batch, operation, other)


def _column_of(default: Any, like: np.ndarray, rows: int) -> np.ndarray:
    if not isinstance(like, np.ndarray):
        raise TypeError(f"a new key takes its dtype from a NumPy array, not from a {type(like).__name__}")
    dtype = like.dtype if leaves.is_numeric(like) else np.dtype(object)
    try:
        return np.full((rows, *like.shape[1:]), np.array(default if rows else 0, dtype))
    except TypeError as error:
        raise TypeError(f"an array of dtype {dtype} cannot hold {default!r}: give another default_value") from error


def _describe(node: Node, path: tree.Path) -> str:
    lines = []
    for key, value in tree.entries(node, path).items():
        text = _describe(value, (*path, key)) if isinstance(value, Node) else pprint.pformat(value)
        label = f"    {key}: "
        lines.append(label + text.replace("\n", "\n" + " " * len(label)) + ",\n")
    return type(node).__name__ + ("(\n" + "".join(lines) + ")" if lines else "()")
