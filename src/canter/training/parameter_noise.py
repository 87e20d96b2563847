"""Exploring with perturbed weights that stay the same for an episode (Plappert et al. 2018)."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from canter import replay


@dataclass
class AdaptiveParamNoiseSpec:
    """How much noise goes on the weights. That adapts, so that it changes the actions by a wanted distance.

    :param desired_action_stddev: for DDPG and TD3, the root mean square change of actions scaled to [-1, 1]. DQN
        takes the divergence that its present epsilon would cause.
    :param adoption_coefficient: the factor of each adjustment.
    :param interval: gradient steps between adjustments.
    """

    initial_stddev: float = 0.1
    desired_action_stddev: float = 0.1
    adoption_coefficient: float = 1.01
    interval: int = 50
    current_stddev: float = field(default=-1.0, kw_only=True)

    def __post_init__(self) -> None:
        if min(self.initial_stddev, self.desired_action_stddev) <= 0 or self.adoption_coefficient < 1:
            raise ValueError(f"Deviations must be positive, and adoption_coefficient at least 1, unlike in {self}.")
        if self.interval < 1:
            raise ValueError(f"interval must be at least 1, not {self.interval}.")
        if self.current_stddev < 0:
            self.current_stddev = self.initial_stddev

    def adapt(self, distance: float, wanted: float | None = None) -> None:
        """One adjustment, after perturbed weights were found to move the actions by `distance` (the paper's eq. 1)."""
        too_far = distance > (self.desired_action_stddev if wanted is None else wanted)
        self.current_stddev *= self.adoption_coefficient ** (-1 if too_far else 1)


class Perturbation:
    """Noisy copies of the trainable weights of a network's linear layers, which can stand in for the real ones.

    The network itself runs on them, so whatever else a user changes in it applies to exploration too. The copies keep
    their addresses, and so one program serves every episode.
    """

    def __init__(self) -> None:
        self._copies: dict[Tensor, Tensor] = {}
        self.is_due = True

    def draw(self, network: nn.Module, stddev: float, noise: replay.Noise) -> None:
        layers = [module for module in network.modules() if isinstance(module, nn.Linear)]
        weights = [weight for layer in layers for weight in layer.parameters() if weight.requires_grad]
        old, self._copies, self.is_due = self._copies, {}, False
        with torch.no_grad(), replay.supplying(noise):
            for weight in weights:
                noisy = weight + stddev * replay.draw("normal", weight.shape, like=weight)
                self._copies[weight] = old[weight].copy_(noisy) if _alike(old.get(weight), noisy) else noisy

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        real = [weight.data for weight in self._copies]
        try:
            for weight, noisy in self._copies.items():
                weight.data = noisy
            yield
        finally:
            for weight, data in zip(self._copies, real):
                weight.data = data


def _alike(old: Tensor | None, new: Tensor) -> bool:
    return old is not None and (old.shape, old.dtype, old.device) == (new.shape, new.dtype, new.device)
