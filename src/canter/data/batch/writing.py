"""Changes the arrays of a batch in place: all of them or, after an error, none."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter.data.batch import leaves, tree
from canter.data.batch.tree import N, Node, Path

Operator = Callable[[Any, Any], Any]


class Write(NamedTuple):
    path: Path
    target: np.ndarray | Tensor
    value: Any


def write_all(writes: Iterable[Write], index: Any) -> None:
    """Does `target[index] = value` for each."""
    undo = []
    for path, target, value in list(writes):
        try:
            at = leaves.index_for(target, index)
            undo.append((target, at, _snapshot(target, at)))
            target[at] = value
        except tree.FAULTS as error:
            for written, at, before in reversed(undo):
                with contextlib.suppress(*tree.FAULTS):  # the last may have failed for being read-only
                    written[at] = before
            raise tree.at_key(path, error) from error


def _snapshot(target: np.ndarray | Tensor, index: Any) -> Any:
    part = target[index]
    if isinstance(target, Tensor):
        return part.clone()
    return part.copy() if isinstance(part, np.ndarray) and np.may_share_memory(part, target) else part


def assignments(node: Node, source: Any, path: Path = ()) -> Iterator[Write]:
    """The writes that put `source` into some rows of `node`. What it lacks is blanked."""
    if not isinstance(source, Node):
        where = f" of the nested batch {tree.name(path)}" if path else ""
        raise ValueError(f"rows{where} are assigned from a Batch or a dict, not from a {type(source).__name__}")
    given, held = vars(source), tree.entries(node, path)
    if new := [tree.name((*path, key)) for key in given if key not in held]:
        raise ValueError(f"assigning to rows cannot create keys, and the Batch has no {', '.join(new)}")
    for key, target in held.items():
        here = (*path, key)
        if isinstance(target, Node):
            yield from assignments(target, given.get(key, Node()), here)
        elif isinstance(target, (np.ndarray, Tensor)):
            yield Write(here, target, given.get(key, leaves.filler(target)))
        else:
            raise TypeError(f"key {tree.name(here)} holds a {type(target).__name__}, which has no rows to assign to")


def blank_out(node: Node, index: Any) -> None:
    """Sets numbers to 0 and objects to None."""
    found = list(tree.leaves(node))
    arrays = [(path, value) for path, _, value in found if isinstance(value, (np.ndarray, Tensor))]
    write_all((Write(path, value, leaves.filler(value)) for path, value in arrays), index)
    for path, holder, value in found:
        if value is not None and not isinstance(value, (np.ndarray, Tensor)):
            message = (
                f"key {tree.name(path)} holds a scalar, which is replaced: the batch that it came from is unchanged"
            )
            warnings.warn(message, stacklevel=3)
            vars(holder)[path[-1]] = type(value)(0) if leaves.is_number(value) else None


def calculate(node: N, operator: Operator, other: Any, path: Path = ()) -> N:
    """A copy of `node` after the in-place `operator`, with a number or with the same keys of another node."""
    held = tree.entries(node, path)
    if isinstance(other, Node) and (odd := held.keys() ^ vars(other).keys()):
        names = ", ".join(tree.name((*path, key)) for key in sorted(odd))
        raise ValueError(f"batches must have the same keys to be added, but only one has {names}")
    made = {}
    for key, value in held.items():
        here, operand = (*path, key), vars(other)[key] if isinstance(other, Node) else other
        if tree.is_reserved(value):
            made[key] = tree.node_of(type(value), {})
        elif isinstance(value, Node) and (isinstance(operand, Node) or leaves.is_number(operand)):
            made[key] = calculate(value, operator, operand, here)
        elif isinstance(value, Node) or isinstance(operand, Node):
            raise TypeError(f"key {tree.name(here)} is a nested batch on one side only")
        else:
            try:
                made[key] = operator(_scratch(value), operand)
            except tree.FAULTS as error:
                raise tree.at_key(here, error) from error
    return tree.node_of(type(node), made)


def _scratch(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else leaves.copied(value)


def overwrite(node: Node, result: Node) -> None:
    """Puts the values of `result`, which has the same nesting, into the memory of `node`."""
    writes, replaced = [], []
    for (path, holder, old), (_, _, new) in zip(tree.leaves(node), tree.leaves(result)):
        if isinstance(old, (np.ndarray, Tensor)):
            writes.append(Write(path, old, new))
        else:
            replaced.append((holder, path[-1], new))
    write_all(writes, ...)
    for holder, key, new in replaced:
        vars(holder)[key] = new
