"""Gaussian distributions for Box actions, plain or squashed into [-1, 1]."""

from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from canter import replay
from canter.nets.distributions.base import Distribution, as_rows, sum_independent_dims

Self = TypeVar("Self", bound=Distribution)


def _log_slope(squashed: Tensor, epsilon: float) -> Tensor:
    """The log of tanh's derivative where its value is `squashed` (Haarnoja et al. 2018, eq. 21)."""
    return (1 - squashed * squashed + epsilon).log()


class TanhBijector:
    """tanh as a change of variables. `epsilon` keeps the log of its derivative finite."""

    def __init__(self, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon

    @staticmethod
    def forward(x: Tensor) -> Tensor:
        return x.tanh()

    @staticmethod
    def atanh(x: Tensor) -> Tensor:
        return (x.log1p() - x.neg().log1p()) * 0.5

    @staticmethod
    def inverse(y: Tensor) -> Tensor:
        """atanh, finite even at -1 and 1."""
        limit = 1 - torch.finfo(y.dtype).eps
        return TanhBijector.atanh(y.clamp(-limit, limit))

    def log_prob_correction(self, x: Tensor) -> Tensor:
        """What to take off the log-density of `x` to get that of `tanh(x)`, entry by entry."""
        return _log_slope(x.tanh(), self.epsilon)


class DiagGaussianDistribution(Distribution):
    """Independent Gaussians. Actions are `[batch, action_dim]`, and samples are differentiable."""

    _row_wise = True

    def __init__(self, action_dim: int) -> None:
        super().__init__()
        self.action_dim = action_dim

    def proba_distribution_net(self, latent_dim: int, log_std_init: float = 0.0) -> tuple[nn.Module, nn.Parameter]:
        """The layer for the means, and a log standard deviation for each entry that is the same in every state."""
        return nn.Linear(latent_dim, self.action_dim), nn.Parameter(torch.ones(self.action_dim) * log_std_init)

    def proba_distribution(self: Self, mean_actions: Tensor, log_std: Tensor) -> Self:
        self.distribution = Normal(mean_actions, log_std.exp())
        return self

    def log_prob(self, actions: Tensor) -> Tensor:
        return sum_independent_dims(self.distribution.log_prob(as_rows(actions, self.distribution.batch_shape)))

    def entropy(self) -> Tensor | None:
        return sum_independent_dims(self.distribution.entropy())

    def sample(self) -> Tensor:
        normal = self.distribution
        if type(normal) is not Normal:  # a subclass has put another family in its place
            return normal.rsample()
        return normal.loc + normal.scale * replay.draw("normal", normal.loc.shape, like=normal.loc)

    def mode(self) -> Tensor:
        return self.distribution.mean

    def actions_from_params(self, mean_actions: Tensor, log_std: Tensor, deterministic: bool = False) -> Tensor:
        return super().actions_from_params(mean_actions, log_std, deterministic=deterministic)

    def log_prob_from_params(self, mean_actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        return super().log_prob_from_params(mean_actions, log_std)


class SquashedDiagGaussianDistribution(DiagGaussianDistribution):
    """tanh of independent Gaussians.

    :param epsilon: keeps the density finite at -1 and 1.
    :ivar gaussian_actions: the last actions chosen, before tanh.
    """

    _row_wise = True
    gaussian_actions: Any = replay.Scratch()

    def __init__(self, action_dim: int, epsilon: float = 1e-6) -> None:
        super().__init__(action_dim)
        self.epsilon = epsilon
        self.gaussian_actions = None

    def log_prob(self, actions: Tensor, gaussian_actions: Tensor | None = None) -> Tensor:
        """Pass `gaussian_actions` where they are known: inverting tanh loses them once it saturates."""
        actions = as_rows(actions, self.distribution.batch_shape)
        unsquashed = TanhBijector.inverse(actions) if gaussian_actions is None else gaussian_actions
        return super().log_prob(unsquashed) - sum_independent_dims(_log_slope(actions, self.epsilon))

    def entropy(self) -> Tensor | None:
        return None

    def sample(self) -> Tensor:
        return self._squash(super().sample())

    def mode(self) -> Tensor:
        return self._squash(super().mode())

    def _squash(self, unsquashed: Tensor) -> Tensor:
        self.gaussian_actions = unsquashed
        return unsquashed.tanh()

    def log_prob_from_params(self, mean_actions: Tensor, log_std: Tensor) -> tuple[Tensor, Tensor]:
        actions = self.actions_from_params(mean_actions, log_std)
        return actions, self.log_prob(actions, self.gaussian_actions)
