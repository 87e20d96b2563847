"""Stacks and concatenates batches. Each value is visited once and copied a fixed number of times."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.batch import leaves, tree
from canter.data.batch.tree import N, Node, Path


def _columns(nodes: Sequence[Node], path: Path) -> dict[str, dict[int, Any]]:
    """For each key, in the order first seen, its value in each node that has one."""
    columns: dict[str, dict[int, Any]] = {}
    for position, node in enumerate(nodes):
        for key, value in tree.entries(node, path).items():
            column = columns.setdefault(key, {})
            if not tree.is_reserved(value):
                column[position] = value
    return columns


def stack(nodes: Sequence[Node], kind: type[N], axis: int, path: Path = ()) -> N:
    """Joins the nodes along a new axis. Where one lacks a key, its row is blank."""
    made = {}
    for key, column in _columns(nodes, path).items():
        here, values = (*path, key), list(column.values())
        has_gaps = 0 < len(values) < len(nodes)
        if has_gaps and axis != 0:
            raise ValueError(f"only some batches have the key {tree.name(here)}, so they stack on axis 0, not {axis}")
        spread = partial(_spread, list(column), len(nodes))
        if all(isinstance(value, Node) for value in values):
            nested = stack(values, kind, axis, here)
            made[key] = tree.rebuild(nested, spread) if has_gaps else nested
            continue
        try:
            joined = _stack_leaves(values, axis, here)
        except tree.FAULTS as error:
            raise tree.at_key(here, error) from error
        made[key] = spread(joined) if has_gaps else joined
    return tree.node_of(kind, made)


def _spread(positions: list[int], total: int, rows: Any) -> Any:
    result = leaves.blank(rows, total)
    result[positions] = rows
    return result


def _stack_leaves(values: list[Any], axis: int, path: Path) -> Any:
    if all(isinstance(value, Tensor) for value in values):
        return torch.stack(values, axis)
    arrays = [value if isinstance(value, np.ndarray) else _as_array(value) for value in values]
    shapes = {array.shape for array in arrays}
    if len(shapes) == 1 or axis != 0:
        return np.stack(arrays, axis)
    message = f"the values at key {tree.name(path)} have different shapes, so they are kept in an array of dtype=object"
    warnings.warn(message, stacklevel=2)
    return np.fromiter(values, object, len(values))


def _as_array(value: Any) -> np.ndarray:
    if isinstance(value, (list, tuple)):
        return leaves.as_numpy(leaves.as_stored(value))
    return leaves.as_numpy(value) if isinstance(value, Tensor) or leaves.is_number(value) else leaves.boxed(value)


def length(node: Node, path: Path = ()) -> int:
    """The rows that every value has. A nested batch with none does not count."""
    sizes = []
    for key, value in tree.entries(node, path).items():
        if isinstance(value, Node):
            if size := length(value, (*path, key)):
                sizes.append(size)
        elif (rows := leaves.n_rows(value)) is not None:
            sizes.append(rows)
        else:
            what = "None" if value is None else "a single value"
            raise TypeError(f"the Batch has no len(), since key {tree.name((*path, key))} holds {what}")
    return min(sizes, default=0)


def check_same_keys(nodes: Sequence[Node]) -> None:
    """A reserved key matches an array, but not a nested batch."""
    outlines = ({path for path, _, _ in tree.walk(node)} for node in nodes)
    first = next(outlines, set())
    for outline in outlines:
        if outline != first:
            odd = ", ".join(map(tree.name, sorted(outline ^ first)[:10]))
            raise ValueError(f"batches must have the same structure to be concatenated, but only some have {odd}")


def cat(nodes: Sequence[Node], kind: type[N]) -> N:
    """Joins the nodes along their first axis. Where one has only reserved a key, its rows are blank."""
    try:
        lengths = [length(node) for node in nodes]
    except TypeError as error:
        raise ValueError(f"scalars can be stacked, but not concatenated: {error}") from error
    return _cat(nodes, kind, lengths, ())


def _cat(nodes: Sequence[Node], kind: type[N], lengths: list[int], path: Path) -> N:
    made = {}
    for key, column in _columns(nodes, path).items():
        here = (*path, key)
        if all(isinstance(value, Node) for value in column.values()):
            nested = [column.get(position, Node()) for position in range(len(nodes))] if column else []
            made[key] = _cat(nested, kind, lengths, here)
            continue
        try:
            made[key] = _cat_leaves(column, lengths)
        except tree.FAULTS as error:
            raise tree.at_key(here, error) from error
    return tree.node_of(kind, made)


def _cat_leaves(column: dict[int, Any], lengths: list[int]) -> Any:
    for position, value in column.items():
        if not isinstance(value, (np.ndarray, Tensor)):
            raise ValueError(f"arrays and tensors can be concatenated, but this is a {type(value).__name__}")
        if len(column) < len(lengths) and len(value) != lengths[position]:
            raise ValueError(f"{len(value)} rows in a batch of {lengths[position]} leave no right place for the blanks")
    first = next(iter(column.values()))
    parts = [column[i] if i in column else leaves.blank(first, rows) for i, rows in enumerate(lengths)]
    if all(isinstance(part, Tensor) for part in parts):
        return torch.cat(parts)
    return np.concatenate([leaves.as_numpy(part) for part in parts])
