"""The mean and variance of a stream of batches."""

import copy
from typing import Any

import numpy as np


class RunningMeanStd:
    """Tracks `mean`, `var` and `count` in float64, merging batches by the pairwise rule of Chan, Golub and LeVeque.

    An update makes new arrays, so statistics that were read earlier stay as they were.

    :param epsilon: the weight of the starting guess, a mean of 0 and a variance of 1.
    :param shape: the shape of one sample.
    """

    per_env: "EnvStatistics | None" = None
    """Under `VecNormalize(norm_scope="per_env")`: each environment's own, of the samples that are pooled here."""

    def __init__(self, epsilon: float = 1e-4, shape: tuple[int, ...] = ()) -> None:
        self.mean: Any = np.zeros(shape)
        self.var: Any = np.ones(shape)
        self.count = epsilon

    def copy(self) -> "RunningMeanStd":
        """An independent copy."""
        return copy.deepcopy(self)

    def combine(self, other: "RunningMeanStd") -> None:
        """Take in all the samples that `other` has seen."""
        self.update_from_moments(other.mean, other.var, other.count)

    def update(self, arr: np.ndarray) -> None:
        """Take in a batch, [sample, ...]."""
        size = len(arr)
        if size == 1:
            self._merge(arr[0], None, 1)
        elif size:
            samples = np.asarray(arr, np.float64)
            mean = np.add.reduce(samples) / size  # ndarray.mean and .var spend several times this in Python
            deviations = samples - mean
            self._merge(mean, np.add.reduce(deviations * deviations), size)

    def update_from_moments(self, batch_mean: np.ndarray, batch_var: np.ndarray, batch_count: float) -> None:
        """Take in a batch that is known only by its mean, variance and size."""
        self._merge(batch_mean, batch_var * batch_count, batch_count)

    def _merge(self, mean: Any, squared_deviations: Any, size: float) -> None:
        total = self.count + size
        gap = mean - self.mean
        shift = gap * (size / total)
        var = (self.var + gap * shift) * (self.count / total)
        self.var = var if squared_deviations is None else var + squared_deviations / total
        self.mean = self.mean + shift
        self.count = total


class EnvStatistics:
    """A running mean and variance for each environment. `mean` and `var` are [env, ...], and `count` is [env]."""

    def __init__(self, mean: np.ndarray, var: np.ndarray, count: np.ndarray) -> None:
        self.mean, self.var, self.count = mean, var, count

    @classmethod
    def starting_from(cls, pooled: RunningMeanStd, n_envs: int, first_count: float) -> "EnvStatistics":
        """Each has the pooled mean and variance, with the starting guess's weight and an equal share of the samples."""
        count = min(first_count, pooled.count) + max(pooled.count - first_count, 0.0) / n_envs
        mean, var = (np.array([moment] * n_envs, np.float64) for moment in (pooled.mean, pooled.var))
        return cls(mean, var, np.full(n_envs, count, np.float64))

    def update(self, samples: np.ndarray, envs: list[int] | slice) -> None:
        """Take in one sample for each of `envs`."""
        self.count[envs] += 1
        share = (1 / self.count[envs]).reshape(-1, *[1] * (self.mean.ndim - 1))
        gap = samples - self.mean[envs]
        shift = gap * share
        self.var[envs] = (self.var[envs] + gap * shift) * (1 - share)
        self.mean[envs] += shift
