"""Generalised state-dependent exploration, gSDE (Raffin, Kober and Stulp 2021)."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Normal

from canter import replay
from canter.nets.distributions.base import Distribution, as_rows, sum_independent_dims
from canter.nets.distributions.gaussian import TanhBijector

_KEPT = ("exploration_mat", "exploration_matrices", "_weights_std")


class StateDependentNoiseDistribution(Distribution):
    """Noise that is a linear function of the policy's features, whose random weights last until they are drawn again.

    :param full_std: learn a deviation for each feature and action entry, and not one for each feature.
    :param use_expln: above zero, let the deviation grow with the log of `log_std` and not exponentially.
    :param squash_output: pass actions through tanh.
    :param learn_features: let gradients reach the features through the noise.
    :param epsilon: keeps square roots and logs away from zero.
    :ivar exploration_matrices: the weights for each env, `[env, feature, action_dim]`.
    :ivar exploration_mat: the weights for a batch of any other size, or of one row, `[feature, action_dim]`.
    """

    exploration_mat: Tensor
    exploration_matrices: Tensor
    _weights_std: Tensor
    _latent_sde: Any = replay.Scratch()
    _std: Any = replay.Scratch()

    def __init__(
        self,
        action_dim: int,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        learn_features: bool = False,
        epsilon: float = 1e-6,
    ) -> None:
        super().__init__()
        self.action_dim = action_dim
        self.full_std = full_std
        self.use_expln = use_expln
        self.learn_features = learn_features
        self.epsilon = epsilon
        self.bijector = TanhBijector(epsilon) if squash_output else None
        self.latent_sde_dim: int | None = None
        self._reusable = False

    def get_std(self, log_std: Tensor) -> Tensor:
        """The standard deviation of each weight, `[feature, action_dim]`."""
        if self.use_expln:
            # Each branch gets only its own entries: an overflow in the one not taken would make the gradient NaN.
            large = log_std > 0
            slow = (log_std * large + self.epsilon).log1p() + 1
            std = torch.where(large, slow, (log_std * ~large).exp())
        else:
            std = log_std.exp()
        return std if self.full_std else std.expand(-1, self.action_dim)

    def sample_weights(self, log_std: Tensor, batch_size: int = 1) -> None:
        """Draw new weights for `batch_size` envs. With gradients on, they are differentiable in `log_std`.

        Otherwise they overwrite the old ones where they fit, so that recorded programs stay valid.
        """
        std = self.get_std(log_std)
        shared = std * replay.draw("normal", std.shape, like=std)
        each = std * replay.draw("normal", (batch_size, *std.shape), like=std)
        if self._can_overwrite_with(each):
            self.exploration_mat.copy_(shared)
            self.exploration_matrices.copy_(each)
            self._weights_std.copy_(std)
        else:
            self.exploration_mat, self.exploration_matrices, self._weights_std = shared, each, std.contiguous()
            self._reusable = not (each.requires_grad or each.is_inference())

    def _can_overwrite_with(self, new: Tensor) -> bool:
        if new.requires_grad or not self._reusable:
            return False
        old = self.exploration_matrices
        return old.shape == new.shape and old.dtype == new.dtype and old.device == new.device

    @property
    def weights_dist(self) -> Normal:
        """What the present weights were drawn from."""
        return Normal(torch.zeros_like(self._weights_std), self._weights_std)

    def convert_weights(self, convert: Callable[[Tensor], Tensor]) -> None:
        """Move or cast the weights, which are not parameters, along with the module that owns this distribution."""
        vars(self).update({name: convert(value) for name, value in vars(self).items() if name in _KEPT})

    def __getstate__(self) -> dict[str, Any]:
        # A tensor in the middle of an autograd graph cannot be deep-copied.
        return {name: value.detach() if name in _KEPT else value for name, value in super().__getstate__().items()}

    def proba_distribution_net(
        self, latent_dim: int, log_std_init: float = -2.0, latent_sde_dim: int | None = None
    ) -> tuple[nn.Module, nn.Parameter]:
        """The layer for the means and the weights' log standard deviation. Also draws the first weights.

        :param latent_sde_dim: how many features drive the noise, if not `latent_dim`.
        """
        self.latent_sde_dim = features = latent_dim if latent_sde_dim is None else latent_sde_dim
        means = nn.Linear(latent_dim, self.action_dim)
        log_std = nn.Parameter(torch.ones(features, self.action_dim if self.full_std else 1) * log_std_init)
        self.sample_weights(log_std.detach())
        return means, log_std

    def proba_distribution(
        self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor
    ) -> "StateDependentNoiseDistribution":
        self._latent_sde = features = self._noise_features(latent_sde)
        self._std = std = self.get_std(log_std)
        variance = (features * features) @ (std * std)
        self.distribution = Normal(mean_actions, (variance + self.epsilon).sqrt())
        return self

    def _noise_features(self, latent_sde: Tensor) -> Tensor:
        return latent_sde if self.learn_features else latent_sde.detach()

    def get_noise(self, latent_sde: Tensor, *, scale: Tensor | float = 1.0) -> Tensor:
        """The noise that the present weights, times `scale`, give for these features, `[batch, action_dim]`."""
        features = self._noise_features(latent_sde)
        rows = features.shape[0]
        if rows > 1 and rows == self.exploration_matrices.shape[0]:
            return (features.unsqueeze(1) @ (self.exploration_matrices * scale)).squeeze(1)
        return features @ (self.exploration_mat * scale)

    def log_prob(self, actions: Tensor) -> Tensor:
        actions = as_rows(actions, self.distribution.batch_shape)
        if self.bijector is None:
            return sum_independent_dims(self.distribution.log_prob(actions))
        unsquashed = self.bijector.inverse(actions)
        terms = self.distribution.log_prob(unsquashed) - self.bijector.log_prob_correction(unsquashed)
        return sum_independent_dims(terms)

    def entropy(self) -> Tensor | None:
        return sum_independent_dims(self.distribution.entropy()) if self.bijector is None else None

    def sample(self) -> Tensor:
        if torch.is_grad_enabled() and not self.exploration_mat.requires_grad:
            # The factor is exactly 1. It gives weights that were drawn in place the gradient of std * noise.
            noise = self.get_noise(self._latent_sde, scale=self._std / self._std.detach())
        else:
            noise = self.get_noise(self._latent_sde)
        return self._squash(self.distribution.mean + noise)

    def mode(self) -> Tensor:
        return self._squash(self.distribution.mean)

    def _squash(self, actions: Tensor) -> Tensor:
        return actions if self.bijector is None else self.bijector.forward(actions)

    def actions_from_params(
        self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor, deterministic: bool = False
    ) -> Tensor:
        return super().actions_from_params(mean_actions, log_std, latent_sde, deterministic=deterministic)

    def log_prob_from_params(self, mean_actions: Tensor, log_std: Tensor, latent_sde: Tensor) -> tuple[Tensor, Tensor]:
        return super().log_prob_from_params(mean_actions, log_std, latent_sde)
