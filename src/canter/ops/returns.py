"""Returns and advantages."""

import math

import numpy as np
import torch
from torch import Tensor

from canter import replay
from canter.distributed.tensors import average


def generalized_advantage(
    rewards: Tensor, values: Tensor, last_values: Tensor, ends: Tensor, gamma: Tensor, gae_lambda: Tensor
) -> Tensor:
    """GAE (Schulman et al. 2016, eq. 16). Shapes are [time, env], and [env] for `last_values`.

    :param ends: 1 where the episode ended on that step. What a truncated one was still worth belongs in `rewards`.
    """
    discounts = gamma * (1 - ends)
    errors = rewards + discounts * torch.cat([values[1:], last_values[None]]) - values

    def look_back(later: Tensor, step: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        advantage = torch.addcmul(step[0], step[1], later)
        return advantage, advantage

    return replay.scan(look_back, torch.zeros_like(errors[0]), (errors, gae_lambda * discounts), reverse=True)[1]


def standardize(advantages: Tensor, ddof: int = 1, ranks: int = 1) -> Tensor:
    """To mean 0 and deviation 1. With `ddof=1` a single sample has no deviation, and is left as it is.

    :param ranks: how many have a batch of this size, and standardise them as one.
    """
    if ranks > 1:
        wide, count = advantages.double(), ranks * advantages.numel()  # so that one exchange serves for both moments
        mean, square = average(torch.stack([wide.mean(), wide.square().mean()])).unbind()
        deviation = ((square - mean * mean).clamp(min=0) * (count / (count - ddof))).sqrt()
        return ((wide - mean) / (deviation + 1e-8)).to(advantages.dtype)
    if len(advantages) <= ddof:
        return advantages
    return (advantages - advantages.mean()) / ((advantages.std() if ddof else advantages.std(correction=0)) + 1e-8)


def explained_variance(y_pred: np.ndarray, y_true: np.ndarray) -> float:
    """1 - Var[y_true - y_pred] / Var[y_true]: 1 is perfect, 0 no better than a constant, NaN if `y_true` is one."""
    if y_pred.ndim != 1 or y_true.ndim != 1:
        raise AssertionError(f"Expected two 1-D arrays, not shapes {y_pred.shape} and {y_true.shape}.")
    if not len(y_true):
        return math.nan
    spread = _variance(y_true)
    return 1 - _variance(y_true - y_pred) / spread if spread else math.nan


def _variance(values: np.ndarray) -> float:
    """A2C logs this for every few steps, and on so few NumPy's own takes ten times as long."""
    if len(values) > 64:
        return float(values.var(dtype=np.float64))
    numbers = values.tolist()
    return math.dist(numbers, [sum(numbers) / len(numbers)] * len(numbers)) ** 2 / len(numbers)
