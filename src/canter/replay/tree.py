"""Nested tuples, lists and dicts, taken apart and put together again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """The same nesting with `function` applied to whatever is not a container, depth first."""
    if not isinstance(tree, (dict, list, tuple)):
        return function(tree)
    if isinstance(tree, dict):
        return {key: map_leaves(function, value) for key, value in tree.items()}
    if isinstance(tree, list):
        return [map_leaves(function, item) for item in tree]
    if type(tree) is tuple:
        return tuple([map_leaves(function, item) for item in tree])
    if hasattr(tree, "_fields"):
        return type(tree)(*[map_leaves(function, item) for item in tree])
    return function(tree)


def leaves_of(tree: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, tree)
    return found


def with_leaves(tree: Any, leaves: Any) -> Any:
    """The nesting of `tree` around other leaves."""
    remaining = iter(leaves)
    return map_leaves(lambda _: next(remaining), tree)
