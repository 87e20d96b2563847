"""What reward signals read, and what they report."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from canter.data.chunks import count_rows, joined, rows_of


class SignalBatch(NamedTuple):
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
        return rows_of(self.observations, rows)

    def at(self, steps: np.ndarray) -> SignalBatch:
        before, after = self.seen(self.rows[steps]), self.seen(self.next_rows[steps])
        return SignalBatch(before, self.actions[steps], after, self.terminated[steps], self.rewards[steps])


def joined_trails(trails: Sequence[Trail]) -> Trail:
    firsts = np.cumsum([0, *[count_rows(trail.observations) for trail in trails]])
    return joined([t._replace(rows=t.rows + first, next_rows=t.next_rows + first) for t, first in zip(trails, firsts)])


class Statistic(NamedTuple):
    key: str
    """In a model's log, after "train/"."""
    tag: str
    """In ML-Agents' TensorBoard."""
