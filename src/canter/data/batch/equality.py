"""Whether two batches hold the same data."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from canter.data.batch import leaves, tree
from canter.data.batch.distributions import recipe
from canter.data.batch.tree import Node, Path

Pairs = Iterable[tuple[Any, Any]]


def same_nodes(left: Node, right: Node, path: Path = ()) -> bool:
    ours, theirs = tree.entries(left, path), vars(right)
    if ours.keys() != theirs.keys():
        return False
    for key, value in ours.items():
        other = theirs[key]
        if isinstance(value, Node) or isinstance(other, Node):
            if not (isinstance(value, Node) and isinstance(other, Node) and same_nodes(value, other, (*path, key))):
                return False
        elif not _same_objects(_with_axis(value), _with_axis(other)):
            return False
    return True


def _with_axis(value: Any) -> np.ndarray | Tensor:
    """A single value equals an array of that one value."""
    if isinstance(value, Tensor):
        return torch.atleast_1d(value)
    return np.atleast_1d(value if isinstance(value, np.ndarray) else leaves.boxed(value))


def _same_objects(left: Any, right: Any) -> bool:
    """A user's objects may be of any depth and refer to themselves, so this keeps a list and does not recurse."""
    waiting = [(left, right)]
    seen: dict[tuple[int, int], Any] = {}  # holds each pair too, so that its addresses are not used again
    while waiting:
        pair = left, right = waiting.pop()
        if (id(left), id(right)) in seen:
            continue
        outcome = _compare(left, right)
        if outcome is False:
            return False
        if outcome is not True:
            seen[id(left), id(right)] = pair
            waiting.extend(outcome)
    return True


def _compare(left: Any, right: Any) -> bool | Pairs:
    """The answer, or the parts on which it depends."""
    if isinstance(left, (np.ndarray, Tensor)) and isinstance(right, (np.ndarray, Tensor)):
        return _compare_arrays(left, right)
    if left is right:
        return True
    if type(left) is not type(right):
        return all(leaves.is_number(each) or isinstance(each, (str, bytes)) for each in (left, right)) and bool(
            left == right
        )
    if isinstance(left, Mapping):
        return left.keys() == right.keys() and [(left[key], right[key]) for key in left]
    if isinstance(left, (list, tuple)):
        return len(left) == len(right) and zip(left, right)
    if isinstance(left, Distribution) and (made_from := recipe(left)):  # its attributes include what has been cached
        return [(made_from, recipe(right))]
    has_fields = hasattr(left, "__dataclass_fields__") or type(left).__eq__ is object.__eq__ or isinstance(left, Node)
    if not has_fields or callable(left):
        return bool(np.all(left == right))
    if getattr(left, "__dict__", None):
        return [(vars(left), vars(right))]
    try:
        return [(left.__reduce_ex__(4), right.__reduce_ex__(4))]  # the state in slots, or in C
    except TypeError:
        return False


def _compare_arrays(left: Any, right: Any) -> bool | Pairs:
    if tuple(left.shape) != tuple(right.shape):
        return False
    if isinstance(left, Tensor) and isinstance(right, Tensor):
        return left.dtype == right.dtype and torch.equal(left, right.to(left.device))
    if left.dtype is torch.bfloat16 or right.dtype is torch.bfloat16:
        return False  # NumPy has no such type
    left, right = leaves.as_numpy(left), leaves.as_numpy(right)
    if left.dtype.name != right.dtype.name:
        return False
    return zip(left.ravel(), right.ravel()) if left.dtype == object else bool(np.array_equal(left, right))
