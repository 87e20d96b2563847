"""Losses per sample. All shapes are [batch]."""

import torch
from torch import Tensor


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The loss whose gradient is the policy gradient (Mnih et al. 2016, sec. 4)."""
    return -advantage * log_prob


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, eq. 7). `ratio` is the action's new probability over its old one."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def value_error(value: Tensor, target: Tensor, old_value: Tensor | None = None, clip: Tensor | None = None) -> Tensor:
    """The squared error of a value, which counts as having moved at most `clip` from `old_value` if those are given."""
    if old_value is not None and clip is not None:
        value = old_value + (value - old_value).clamp(-clip, clip)
    return (value - target).square()


def kl_estimate(ratio: Tensor, log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL(old, new) that is never negative."""
    return ratio - 1 - log_ratio
