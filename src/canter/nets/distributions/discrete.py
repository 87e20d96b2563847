"""Distributions for Discrete, MultiDiscrete and MultiBinary actions. Each takes logits."""

import contextlib
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Bernoulli, Categorical

from canter import replay
from canter.nets.distributions.base import Distribution, as_rows

Self = TypeVar("Self", bound=Distribution)

RULED_OUT = -1e8
"""The logit of a masked option. Its probability is exactly 0, and unlike minus infinity it leaves 0 * logit at 0."""


def _allowed(masks: Any, like: Tensor, width: int) -> Tensor:
    return torch.as_tensor(masks, device=like.device).bool().reshape(-1, width)


def split_masks(masks: Any, like: Tensor, widths: list[int]) -> Sequence[Tensor | None]:
    """The masks of several choices, from one that has them end to end."""
    return [None] * len(widths) if masks is None else _allowed(masks, like, sum(widths)).split(widths, dim=1)


class MaskableCategorical(Categorical):
    """PyTorch's `Categorical`, some of whose options may be ruled out by `masks`: false where one is not allowed."""

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: bool | None = None,
        masks: Any = None,
    ) -> None:
        self._original_logits = logits if probs is None and logits is not None else Categorical(probs, logits).logits
        self._validates = validate_args
        self.apply_masking(masks)

    def apply_masking(self, masks: Any) -> None:
        """Uses these masks in place of the last. None allows everything."""
        logits, self.masks = self._original_logits, None
        if masks is not None:
            self.masks = _allowed(masks, logits, logits.shape[-1]).reshape(logits.shape)
            logits = torch.where(self.masks, logits, RULED_OUT)
        with contextlib.suppress(AttributeError):
            del self.probs  # PyTorch works it out once, and keeps it
        super().__init__(logits=logits, validate_args=self._validates)


class _MaskedBernoulli(Bernoulli):
    def __init__(self, switches: Bernoulli, masks: Any) -> None:
        logits = switches._original_logits if isinstance(switches, _MaskedBernoulli) else switches.logits
        self._original_logits: Tensor = logits
        if masks is not None:
            off, on = _allowed(masks, logits, 2).reshape(*logits.shape, 2).unbind(-1)
            logits = torch.where(on, torch.where(off, logits, -RULED_OUT), RULED_OUT)
        super().__init__(logits=logits)


def _categorical(logits: Tensor) -> Categorical:
    """It keeps the logits as they came: once they are normalised, a huge one has swamped the rest, masked or not."""
    choices: Any = Categorical(logits=logits)
    choices._original_logits = logits
    return choices


def _masked(choices: Any, masks: Any) -> Categorical:
    """A new distribution, since snapshots share the old one."""
    logits = choices._original_logits if hasattr(choices, "_original_logits") else choices.logits
    return MaskableCategorical(logits=logits, masks=masks)


def sample_categorical(choices: Categorical, start: int) -> Tensor:
    # Of independent exponential clocks with these rates, each rings first with just that probability.
    probs = choices.probs
    waits = replay.draw("exponential", probs.shape, like=probs).clamp_min(torch.finfo(probs.dtype).tiny)
    actions = choices._drawn = _best(probs / waits, start)  # type: ignore[attr-defined]
    return actions


def _best(scores: Tensor, start: int) -> Tensor:
    index = scores.argmax(dim=-1)
    return index + start if start else index


def choice_log_prob(choices: Categorical, actions: Tensor, start: int) -> Tensor:
    if getattr(choices, "_drawn", None) is actions and type(choices).log_prob is Categorical.log_prob:
        # Its own sample needs no validation, which eagerly takes longer than the rest.
        return choices.logits.gather(-1, (actions - start if start else actions).unsqueeze(-1)).squeeze(-1)
    if not actions.is_floating_point():
        actions = actions.long()  # in a narrow dtype, taking off the start could wrap around
    return choices.log_prob(actions - start if start else actions)


class _FromLogits(Distribution):
    def actions_from_params(self, action_logits: Tensor, deterministic: bool = False) -> Tensor:
        return super().actions_from_params(action_logits, deterministic=deterministic)

    def log_prob_from_params(self, action_logits: Tensor) -> tuple[Tensor, Tensor]:
        return super().log_prob_from_params(action_logits)


class CategoricalDistribution(_FromLogits):
    """One choice among `action_dim`, numbered from `start`. Actions are `[batch]`."""

    _row_wise = True

    def __init__(self, action_dim: int, *, start: int = 0) -> None:
        super().__init__()
        self.action_dim = action_dim
        self.start = start

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.action_dim)

    def proba_distribution(self: Self, action_logits: Tensor) -> Self:
        self.distribution = _categorical(action_logits)
        return self

    def apply_masking(self, masks: Any) -> None:
        self.distribution = _masked(self.distribution, masks)

    def log_prob(self, actions: Tensor) -> Tensor:
        return choice_log_prob(self.distribution, actions, self.start)

    def entropy(self) -> Tensor:
        return self.distribution.entropy()

    def sample(self) -> Tensor:
        return sample_categorical(self.distribution, self.start)

    def mode(self) -> Tensor:
        return _best(self.distribution.probs, self.start)


class MultiCategoricalDistribution(_FromLogits):
    """Independent choices. Actions are `[batch, len(action_dims)]`, and `distribution` is a list.

    :param action_dims: how many options each choice has.
    :param start: the number of each choice's first option; zeros by default.
    """

    _row_wise = True

    def __init__(self, action_dims: list[int], *, start: Sequence[int] | None = None) -> None:
        super().__init__()
        self.action_dims = [int(size) for size in action_dims]
        self.start = (0,) * len(action_dims) if start is None else tuple(int(first) for first in start)

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, sum(self.action_dims))

    def proba_distribution(self, action_logits: Tensor) -> "MultiCategoricalDistribution":
        self.distribution = [_categorical(block) for block in action_logits.split(self.action_dims, dim=-1)]
        return self

    def apply_masking(self, masks: Any) -> None:
        choices = self.distribution
        blocks = split_masks(masks, choices[0].logits, self.action_dims)
        self.distribution = [_masked(choice, block) for choice, block in zip(choices, blocks)]

    def log_prob(self, actions: Tensor) -> Tensor:
        choices = self.distribution
        columns = as_rows(actions, (*choices[0].batch_shape, len(choices))).unbind(dim=-1)
        if len(columns) != len(choices):
            raise ValueError(f"Each action must have {len(choices)} entries, but the batch is {tuple(actions.shape)}.")
        terms = [choice_log_prob(choice, column, start) for choice, column, start in zip(choices, columns, self.start)]
        return torch.stack(terms, dim=-1).sum(dim=-1)

    def entropy(self) -> Tensor:
        return torch.stack([choice.entropy() for choice in self.distribution], dim=-1).sum(dim=-1)

    def sample(self) -> Tensor:
        return torch.stack(
            [sample_categorical(choice, start) for choice, start in zip(self.distribution, self.start)], dim=-1
        )

    def mode(self) -> Tensor:
        return torch.stack([_best(choice.probs, start) for choice, start in zip(self.distribution, self.start)], dim=-1)


class BernoulliDistribution(_FromLogits):
    """`action_dims` independent switches. Actions are zeros and ones as floats, `[batch, action_dims]`."""

    _row_wise = True

    def __init__(self, action_dims: int) -> None:
        super().__init__()
        self.action_dims = action_dims

    def proba_distribution_net(self, latent_dim: int) -> nn.Module:
        return nn.Linear(latent_dim, self.action_dims)

    def proba_distribution(self: Self, action_logits: Tensor) -> Self:
        self.distribution = Bernoulli(logits=action_logits)
        return self

    def apply_masking(self, masks: Any) -> None:
        self.distribution = _MaskedBernoulli(self.distribution, masks)

    def log_prob(self, actions: Tensor) -> Tensor:
        logits = self.distribution.logits
        return self.distribution.log_prob(as_rows(actions, logits.shape).to(logits.dtype)).sum(dim=-1)

    def entropy(self) -> Tensor:
        return self.distribution.entropy().sum(dim=-1)

    def sample(self) -> Tensor:
        probs = self.distribution.probs
        return (replay.draw("uniform", probs.shape, like=probs) < probs).to(probs.dtype)

    def mode(self) -> Tensor:
        probs = self.distribution.probs
        return (probs > 0.5).to(probs.dtype)
