"""Batch renormalisation (Ioffe 2017), as CrossQ uses it."""

import torch
from torch import Tensor, nn

from canter import replay


class BatchRenorm(nn.Module):
    """Batch normalisation whose training passes are corrected towards the running statistics. Features come last.

    :param momentum: the share of each batch in the running statistics.
    :param affine: learn a scale and a bias.
    :param warmup_steps: training passes during which it is plain batch normalisation.
    :ivar rmax: the largest factor, and `dmax` the largest shift in deviations, of the correction.
    """

    ra_mean: Tensor
    ra_var: Tensor
    steps: Tensor

    def __init__(
        self,
        num_features: int,
        eps: float = 0.001,
        momentum: float = 0.01,
        affine: bool = True,
        warmup_steps: int = 100_000,
    ) -> None:
        super().__init__()
        self.register_buffer("ra_mean", torch.zeros(num_features))
        self.register_buffer("ra_var", torch.ones(num_features))
        self.register_buffer("steps", torch.tensor(0))
        self.scale, self.bias = nn.Parameter(torch.ones(num_features)), nn.Parameter(torch.zeros(num_features))
        self.num_features, self.eps, self.momentum, self.affine = num_features, eps, momentum, affine
        self.warmup_steps, self.rmax, self.dmax = warmup_steps, 3.0, 5.0

    def _check_input_dim(self, x: Tensor) -> None:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        centred, variance = self._by_batch(x) if self.training else (x - self.ra_mean, self.ra_var)
        factor = (variance + self.eps).rsqrt()
        return centred * (factor * self.scale) + self.bias if self.affine else centred * factor

    def _by_batch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`x` less the corrected mean, and the corrected variance. Also moves the running statistics."""
        if len(x) < 2:
            raise ValueError("Batch renormalisation needs a batch_size of at least 2 to find a variance.")
        mean = x.mean(0)
        centred = x - mean
        variance = centred.square().sum(0) / (len(x) - 1)
        if not replay.is_recording() and self.steps <= self.warmup_steps:  # a program must serve for both stages
            self._track(mean, variance)
            return centred, variance
        with torch.no_grad():
            warm, running_std = self.steps > self.warmup_steps, (self.ra_var + self.eps).sqrt()
            ratio = torch.where(warm, ((variance + self.eps).sqrt() / running_std).clamp(1 / self.rmax, self.rmax), 1)
            shift = torch.where(warm, ((mean - self.ra_mean) / running_std).clamp(-self.dmax, self.dmax), 0)
        self._track(mean, variance)
        # A feature that is the same in the whole batch, as a dead unit's is, would have an infinite slope here.
        spread = variance.clamp_min(torch.finfo(x.dtype).tiny).sqrt()
        return centred + shift * spread / ratio, variance / ratio.square()

    def _track(self, mean: Tensor, variance: Tensor) -> None:
        self.ra_mean.lerp_(mean.detach(), self.momentum)
        self.ra_var.lerp_(variance.detach(), self.momentum)
        self.steps.add_(1)

    def extra_repr(self) -> str:
        return f"{self.num_features}, momentum={self.momentum}, warmup_steps={self.warmup_steps}, affine={self.affine}"


class BatchRenorm1d(BatchRenorm):
    """For [batch, feature]."""

    _row_wise = True  # as `predict` runs it, on the running statistics

    def _check_input_dim(self, x: Tensor) -> None:
        if x.dim() < 2:
            raise ValueError(f"Expected a batch of feature vectors, not a tensor of shape {tuple(x.shape)}.")
