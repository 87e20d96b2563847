"""Losses per sample. Shapes are [batch] unless a function says otherwise."""

import torch
from torch import Tensor


def policy_gradient(log_prob: Tensor, advantage: Tensor) -> Tensor:
    """The loss whose gradient is the policy gradient (Mnih et al. 2016, sec. 4)."""
    return -advantage * log_prob


def clipped_surrogate(ratio: Tensor, advantage: Tensor, clip: Tensor) -> Tensor:
    """PPO's policy loss (Schulman et al. 2017, eq. 7). `ratio` is the action's new probability over its old one."""
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage)


def dual_clipped(loss: Tensor, advantage: Tensor, bound: Tensor) -> Tensor:
    """`clipped_surrogate` with a cap on what a large ratio costs where the advantage is negative (Ye et al. 2020)."""
    return torch.where(advantage < 0, torch.minimum(loss, -bound * advantage), loss)


def value_error(value: Tensor, target: Tensor, old_value: Tensor | None = None, clip: Tensor | None = None) -> Tensor:
    """The squared error of a value, which counts as having moved at most `clip` from `old_value` if those are given."""
    if old_value is not None and clip is not None:
        value = old_value + (value - old_value).clamp(-clip, clip)
    return (value - target).square()


def larger_value_error(value: Tensor, target: Tensor, old_value: Tensor, clip: Tensor) -> Tensor:
    """The larger of `value_error` with and without clipping, so that a value that has moved the wrong way returns."""
    return torch.maximum(value_error(value, target), value_error(value, target, old_value, clip))


def kl_estimate(ratio: Tensor, log_ratio: Tensor, estimator: str = "k3") -> Tensor:
    """An estimate of KL(old, new) that is never negative. "k3" is unbiased, and "k2" is right to second order."""
    return 0.5 * log_ratio.square() if estimator == "k2" else ratio - 1 - log_ratio


def huber(error: Tensor) -> Tensor:
    """Half the square within 1 of zero, and linear beyond."""
    return torch.nn.functional.smooth_l1_loss(error, torch.zeros_like(error), reduction="none")


def quantile_huber(quantiles: Tensor, targets: Tensor, fractions: Tensor | None = None) -> Tensor:
    """The quantile Huber loss of each estimate, averaged over the targets (Dabney et al. 2018, eq. 10, kappa 1).

    :param quantiles: [..., n], which is also the shape of the result.
    :param targets: [..., m], taken as constants.
    :param fractions: the share of the distribution below each quantile; by default the middles of n equal parts.
    """
    if fractions is None:
        count = quantiles.shape[-1]
        fractions = (torch.arange(count, dtype=quantiles.dtype, device=quantiles.device) + 0.5) / count
    # With the slope written out, no [..., n, m] tensor has to last until the backward pass, or be stored at all.
    with torch.no_grad():
        errors = targets.unsqueeze(-2) - quantiles.unsqueeze(-1)
        clipped = errors.clamp(-1, 1)
        slopes = torch.where(errors < 0, 1 - fractions.unsqueeze(-1), fractions.unsqueeze(-1)) * clipped
        loss, slope = (slopes * (errors - 0.5 * clipped)).mean(-1), slopes.mean(-1)
    return loss - slope * (quantiles - quantiles.detach())


def quantile_huber_loss(
    current_quantiles: Tensor, target_quantiles: Tensor, cum_prob: Tensor | None = None, sum_over_quantiles: bool = True
) -> Tensor:
    """`quantile_huber` as one number. Quantiles are [batch, n] or [batch, critic, n], and `cum_prob` is [..., n, 1]."""
    shapes = f"{tuple(current_quantiles.shape)} and {tuple(target_quantiles.shape)}"
    if current_quantiles.ndim not in (2, 3) or current_quantiles.ndim != target_quantiles.ndim:
        raise ValueError(f"The quantiles and their targets must both have 2 dimensions, or both 3, not {shapes}.")
    if len(current_quantiles) != len(target_quantiles):
        raise ValueError(f"The quantiles and their targets must have one batch size, not {shapes}.")
    loss = quantile_huber(current_quantiles, target_quantiles, None if cum_prob is None else cum_prob.squeeze(-1))
    return (loss.sum(-1) if sum_over_quantiles else loss).mean()


def batch_mean(losses: Tensor, weights: Tensor | None) -> Tensor:
    """The mean of `losses`, [batch, ...], with each sample's multiplied by its weight."""
    if weights is None:
        return losses.mean()
    if losses.shape[:1] != weights.shape[:1]:
        raise ValueError(f"Prioritised replay needs a loss for each of {len(weights)} samples, not {losses.shape}.")
    return (losses.reshape(len(weights), -1).mean(1) * weights.flatten()).mean()
