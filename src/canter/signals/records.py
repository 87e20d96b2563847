"""What reward signals read, and what they report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.replay.tree import leaves_of, map_leaves, with_leaves


class Transitions(NamedTuple):
    """Arrays or tensors, `[batch, ...]`."""

    observations: Any
    """As the environment gave them, before any `VecNormalize`."""
    actions: Any
    """Flat floats: what the environment got, with each Box scaled to [-1, 1]."""
    next_observations: Any
    terminated: Any
    rewards: Any = None
    """The environment's, which only the extrinsic signal reads."""


class Trail(NamedTuple):
    """Transitions that share one table of observations, in which each step has a row and so does its successor."""

    observations: Any
    rows: np.ndarray
    next_rows: np.ndarray
    actions: np.ndarray
    terminated: np.ndarray
    rewards: np.ndarray

    def seen(self, rows: np.ndarray) -> Any:
        return map_leaves(lambda leaf: leaf.take(rows, 0), self.observations)

    def at(self, steps: np.ndarray) -> Transitions:
        before, after = self.seen(self.rows[steps]), self.seen(self.next_rows[steps])
        return Transitions(before, self.actions[steps], after, self.terminated[steps], self.rewards[steps])


def joined(batches: Sequence[Any]) -> Any:
    """Batches of the same nesting, end to end."""
    columns = zip(*map(leaves_of, batches))
    return with_leaves(batches[0], [None if column[0] is None else np.concatenate(column) for column in columns])


def joined_trails(trails: Sequence[Trail]) -> Trail:
    firsts = np.cumsum([0, *[len(leaves_of(trail.observations)[0]) for trail in trails]])
    return joined([t._replace(rows=t.rows + first, next_rows=t.next_rows + first) for t, first in zip(trails, firsts)])


def in_chunks(count: int, size: int) -> np.ndarray:
    """`range(count)` as `[chunk, size]`, filled up with its last number, so that one program serves any count."""
    return np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)


class Statistic(NamedTuple):
    key: str
    """In a model's log, after "train/"."""
    tag: str
    """In ML-Agents' TensorBoard."""
