"""Turns what a user gives into what a batch stores."""

import contextlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from canter.data.batch import joining, tree
from canter.data.batch.leaves import as_stored, is_number, is_numeric
from canter.data.batch.tree import N, Node, Path

RECORDS = (dict, Node, Mapping)


def parse(value: Any, kind: type[Node], path: Path) -> Any:
    """The stored form of the value at `path`. Dicts, and lists of them, become nodes of `kind`."""
    if value is None or isinstance(value, Tensor) or (isinstance(value, np.ndarray) and is_numeric(value)):
        return value
    if isinstance(value, Node):
        tree.check_nesting(value, path)
        return value
    if is_number(value):
        return np.asanyarray(value)
    if isinstance(value, RECORDS):
        return parse_record(value, kind, path)
    if is_rows(value):
        return parse_rows(value, kind, path)
    if isinstance(value, (list, tuple)):
        _check_lists(value, path, depth=0)
    try:
        return as_stored(value)
    except (ValueError, RuntimeError) as error:
        raise TypeError(f"the items for key {tree.name(path)} do not form one array or tensor: {error}") from error


def settle(node: N, kind: type[Node]) -> N:
    """The values in their stored form. One row of a batch holds bare numbers, and lists and dicts too."""

    def stored(value: Any) -> Any:
        if is_number(value) or isinstance(value, (list, tuple, dict)):
            with contextlib.suppress(AssertionError, TypeError, ValueError):  # then it has no other form
                return parse(value, kind, ())
        return value

    return tree.rebuild(node, stored)


def parse_record(record: Any, kind: type[N], path: Path = ()) -> N:
    """A new node from a mapping or another node."""
    if len(path) >= tree.MAX_DEPTH:
        raise tree.too_deep(path)
    node = object.__new__(kind)
    made = vars(node)
    for key, value in (vars(record) if isinstance(record, Node) else record).items():
        if not isinstance(key, str):
            where = f" under {tree.name(path)}" if path else ""
            raise AssertionError(f"the keys of a Batch must be strings, but one{where} is {key!r}")
        made[key] = parse(value, kind, (*path, key))
    return node


def is_rows(value: Any) -> bool:
    """Whether this is a sequence of dicts or batches, one for each row."""
    if isinstance(value, np.ndarray):
        listed = value.dtype == object and value.ndim > 0
    else:
        listed = isinstance(value, (list, tuple)) and len(value) > 0
    return listed and all(isinstance(row, RECORDS) for row in value)


def parse_rows(rows: Any, kind: type[N], path: Path = ()) -> N:
    nodes = [row if isinstance(row, Node) else parse_record(row, kind, path) for row in rows]
    return joining.stack(nodes, kind, 0, path)


def _check_lists(items: list | tuple, path: Path, depth: int) -> None:
    """NumPy can search a list that contains itself until memory runs out."""
    if depth >= tree.MAX_DEPTH:
        raise tree.too_deep(path)
    if any(issubclass(kind, (list, tuple)) for kind in set(map(type, items))):
        for item in items:
            if isinstance(item, (list, tuple)):
                _check_lists(item, path, depth + 1)
