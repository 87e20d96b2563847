"""Cutting nested arrays into chunks of one size, so that one program serves any number of rows, and joining them."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from canter.replay.tree import leaves_of, map_leaves, with_leaves


def in_chunks(count: int, size: int) -> np.ndarray:
    """`range(count)` as `[chunk, size]`, filled up with its last number."""
    return np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)


def count_rows(batch: Any) -> int:
    return len(leaves_of(batch)[0])


def rows_of(batch: Any, rows: np.ndarray) -> Any:
    return map_leaves(lambda leaf: leaf.take(rows, 0), batch)


def chunks_of(batch: Any, size: int) -> Iterator[Any]:
    """The last is filled up with its last row."""
    return (rows_of(batch, rows) for rows in in_chunks(count_rows(batch), size))


def by_chunks(function: Callable[[Any], np.ndarray], batch: Any, size: int) -> np.ndarray:
    """`function(batch)`, for one that gives a row for each row."""
    return np.concatenate([function(chunk) for chunk in chunks_of(batch, size)])[: count_rows(batch)]


def joined(batches: Sequence[Any]) -> Any:
    """Batches of the same nesting, end to end."""
    columns = zip(*map(leaves_of, batches))
    return with_leaves(batches[0], [None if column[0] is None else np.concatenate(column) for column in columns])
