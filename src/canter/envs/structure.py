"""Walking Dict and Tuple spaces, and values nested like them.

A batch of a Dict or Tuple space is the same nesting with a leading env axis on each leaf array.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

Path = tuple[Any, ...]
"""The keys and indices that lead from the root of a space to one of its parts."""


def is_nested(space: spaces.Space) -> bool:
    """Whether the space holds other spaces."""
    return isinstance(space, spaces.Dict | spaces.Tuple)


def children(space: spaces.Space) -> list[tuple[Any, spaces.Space]]:
    """The (key or index, subspace) pairs one level down; none for a leaf."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return []


def leaves(space: spaces.Space) -> list[tuple[Path, spaces.Space]]:
    """Every part that is neither Dict nor Tuple, in the space's order. A plain space is its own leaf, at `()`."""
    if not is_nested(space):
        return [((), space)]
    return [((key, *path), leaf) for key, child in children(space) for path, leaf in leaves(child)]


def leaf_at(value: Any, path: Path) -> Any:
    """The part of a nested value (or space) that `path` leads to."""
    for key in path:
        value = value[key]
    return value


def describe(path: Path, root: str = "obs") -> str:
    """A path as a user would write it: `obs['arm'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def map_space(fn: Callable[..., Any], space: spaces.Space, *values: Any) -> Any:
    """Call `fn(leaf_space, *leaf_values)` on each leaf, in order, and nest the results in dicts and tuples."""
    if type(space) is spaces.Box:  # the next two tests go through abstract base classes, and take microseconds
        return fn(space, *values)
    if isinstance(space, spaces.Dict):
        return {key: map_space(fn, child, *[value[key] for value in values]) for key, child in space.spaces.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(map_space(fn, child, *[value[i] for value in values]) for i, child in enumerate(space.spaces))
    return fn(space, *values)


def nest(space: spaces.Space, parts: Sequence[Any]) -> Any:
    """Nest one value for each of `leaves(space)` as the space is nested."""
    remaining = iter(parts)
    return map_space(lambda _: next(remaining), space)


def with_leaves(space: spaces.Space, replacements: Mapping[Path, spaces.Space]) -> spaces.Space:
    """A space like `space`, keys in the same order, with the leaves at the given paths replaced."""
    if () in replacements or not replacements:
        return replacements.get((), space)
    parts = [
        (key, with_leaves(child, {path[1:]: leaf for path, leaf in replacements.items() if path[0] == key}))
        for key, child in children(space)
    ]
    return spaces.Dict(parts) if isinstance(space, spaces.Dict) else spaces.Tuple(child for _, child in parts)


def with_leaf(value: Any, path: Path, leaf: Any) -> Any:
    """A nested value with one leaf replaced. The containers on the way are new, and `value` is left as it was."""
    if not path:
        return leaf
    key = path[0]
    part = with_leaf(value[key], path[1:], leaf)
    return (*value[:key], part, *value[key + 1 :]) if isinstance(value, tuple | list) else {**value, key: part}


def stack(space: spaces.Space, values: Sequence[Any]) -> Any:
    """One batch, in new arrays of the space's dtypes, from a value for each env."""
    return map_space(lambda leaf, *parts: np.array(parts, dtype=leaf.dtype), space, *values)


def unstack(space: spaces.Space, batch: Any, n: int) -> list[Any]:
    """The value of each of the `n` envs in a batch. Rows are views of the batch's arrays."""
    if isinstance(space, spaces.Dict):
        columns = {key: unstack(child, batch[key], n) for key, child in space.spaces.items()}
        return [{key: column[i] for key, column in columns.items()} for i in range(n)]
    if isinstance(space, spaces.Tuple):
        parts = [unstack(child, batch[position], n) for position, child in enumerate(space.spaces)]
        return [tuple(part[i] for part in parts) for i in range(n)]
    return [batch[i] for i in range(n)]
