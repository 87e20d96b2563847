"""Missing values: None, NaN and NaT."""

import sys
from numbers import Number
from typing import Any

import numpy as np
from torch import Tensor

from canter.data.batch import joining, leaves, parsing, tree
from canter.data.batch.tree import N, Node


def null_mask(value: Any) -> np.ndarray:
    """Booleans in the shape of one value."""
    if isinstance(value, Tensor):
        return value.isnan().numpy(force=True)
    if isinstance(value, list):  # one row of an array of lists
        value = np.array(value, object)
    if not isinstance(value, np.ndarray):
        return np.array(_is_null(value))
    if value.dtype == object:
        return np.fromiter(map(_is_null, value.ravel()), bool, value.size).reshape(value.shape)
    return np.asarray(value != value)


def _is_null(item: Any) -> bool:
    if isinstance(item, (Number, np.datetime64)):
        return bool(item != item)
    pandas = sys.modules.get("pandas")  # its own markers exist only once the user has loaded it
    return item is None or (pandas is not None and (item is pandas.NA or item is pandas.NaT))


def without_null_rows(node: N) -> N:
    rows = np.arange(joining.length(node))
    if len(rows):
        masks = tree.rebuild(node, lambda value: null_mask(leaves.select(rows, value)))
        found = [mask.any(axis=tuple(range(1, mask.ndim))) for _, _, mask in tree.leaves(masks) if mask.ndim]
        rows = rows[~np.any(found, axis=0)] if found else rows
    if not len(rows):
        return tree.node_of(type(node), {})
    return tree.rebuild(node, lambda value: _narrowed(leaves.select(rows, value), type(node)))


def _narrowed(value: Any, kind: type[Node]) -> Any:
    """An array that held objects only for the sake of its Nones, as it would have been stored without them."""
    if not isinstance(value, np.ndarray) or value.dtype != object:
        return value
    if all(map(leaves.is_number, value.ravel())):
        return np.array(value.tolist())
    return parsing.parse_rows(value, kind) if parsing.is_rows(value) else value
