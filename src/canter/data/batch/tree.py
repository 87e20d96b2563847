"""The nesting of a batch, and walks over it that know where they are and refuse to go on for ever."""

from collections.abc import Callable, Iterator, Sequence
from types import EllipsisType
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

MAX_DEPTH = 64

IndexType = int | np.integer | slice | EllipsisType | np.ndarray | Tensor | Sequence[Any]
Path = tuple[str, ...]
N = TypeVar("N", bound="Node")

FAULTS = (NotImplementedError, ValueError, IndexError, TypeError, OverflowError, RuntimeError)
"""What NumPy and PyTorch raise about one value."""


class Node:
    """One level of a batch. Its entries are its `__dict__`; an entry that is not a `Node` is a leaf.

    A key may hide a method of the same name, so this package reads entries through `vars` alone.
    """


def node_of(kind: type[N], entries: dict[str, Any]) -> N:
    """A node around entries that are already in their stored form."""
    node = object.__new__(kind)
    vars(node).update(entries)
    return node


def is_reserved(value: Any) -> bool:
    """A batch with no keys holds the place of a value that is yet to come."""
    return isinstance(value, Node) and not vars(value)


def name(path: Path) -> str:
    return repr(".".join(path))


def at_key(path: Path, error: Exception) -> Exception:
    """One of `FAULTS` again, saying which key it is about."""
    return next(kind for kind in FAULTS if isinstance(error, kind))(f"at key {name(path)} of the Batch: {error}")


def too_deep(path: Path) -> ValueError:
    where = f" under {name(path[:3])}" if path else ""
    return ValueError(
        f"the data{where} contains itself, or is nested more than the {MAX_DEPTH} levels that a Batch holds"
    )


def entries(node: Node, path: Path) -> dict[str, Any]:
    """The entries of the node that a walk has reached by `path`."""
    if len(path) >= MAX_DEPTH:
        raise too_deep(path)
    return vars(node)


def walk(node: Node, path: Path = ()) -> Iterator[tuple[Path, Node, Any]]:
    """The path, holder and value of each entry at every level, a nested batch before its own entries."""
    for key, value in entries(node, path).items():
        yield (*path, key), node, value
        if isinstance(value, Node):
            yield from walk(value, (*path, key))


def leaves(node: Node) -> Iterator[tuple[Path, Node, Any]]:
    return (entry for entry in walk(node) if not isinstance(entry[2], Node))


def check_nesting(node: Node, path: Path = (), inside: Node | None = None) -> None:
    """Refuses a node that would be too deep at `path`, or that contains the one it is being put `inside`."""
    if node is inside:
        raise ValueError(f"a Batch cannot contain itself, as it would at key {name(path)}")
    for key, value in entries(node, path).items():
        if isinstance(value, Node):
            check_nesting(value, (*path, key), inside)


def rebuild(
    node: N, function: Callable[[Any], Any], faults: tuple[type[Exception], ...] = FAULTS, path: Path = ()
) -> N:
    """New nodes of the same nesting around `function(leaf)`. Errors among `faults` gain the name of the key."""
    result = object.__new__(type(node))
    made = vars(result)
    for key, value in entries(node, path).items():
        if isinstance(value, Node):
            made[key] = rebuild(value, function, faults, (*path, key))
            continue
        try:
            made[key] = function(value)
        except faults as error:
            raise at_key((*path, key), error) from error
    return result


def as_dict(node: Node, path: Path = ()) -> dict[str, Any]:
    items = entries(node, path).items()
    return {key: as_dict(value, (*path, key)) if isinstance(value, Node) else value for key, value in items}
