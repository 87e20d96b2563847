"""Choices that Tianshou spells as small objects: optimizers, schedules, noise and the entropy's weight."""

from collections.abc import Callable
from typing import Any

import torch

from canter.experiment.builders.config import SamplingConfig
from canter.experiment.builders.parts import Part


class OptimizerFactory(Part):
    """A subclass writes `create_optimizer_for_params`. Its models then need `trust` or `custom_objects` to load."""

    def create_optimizer_for_params(self, params: Any, lr: float) -> torch.optim.Optimizer:
        raise NotImplementedError(f"{type(self).__name__} must define `create_optimizer_for_params`")

    def policy_kwargs(self) -> dict[str, Any]:
        return {"optimizer_class": self.create_optimizer_for_params, "optimizer_kwargs": {}}


class OptimizerFactoryTorch(OptimizerFactory):
    """`optim_class(parameters, lr=..., **kwargs)`."""

    def __init__(self, optim_class: Callable[..., torch.optim.Optimizer], **kwargs: Any) -> None:
        self.optim_class, self.kwargs = optim_class, kwargs

    def create_optimizer_for_params(self, params: Any, lr: float) -> torch.optim.Optimizer:
        return self.optim_class(params, lr=lr, **self.kwargs)

    def policy_kwargs(self) -> dict[str, Any]:
        if type(self).create_optimizer_for_params is not OptimizerFactoryTorch.create_optimizer_for_params:
            return super().policy_kwargs()
        return {"optimizer_class": self.optim_class, "optimizer_kwargs": dict(self.kwargs)}


class OptimizerFactoryAdam(OptimizerFactoryTorch):
    def __init__(self, betas: tuple[float, float] = (0.9, 0.999), eps: float = 1e-8, weight_decay: float = 0) -> None:
        super().__init__(torch.optim.Adam, betas=betas, eps=eps, weight_decay=weight_decay)


class OptimizerFactoryRMSprop(OptimizerFactoryTorch):
    def __init__(
        self,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
    ) -> None:
        options = {"weight_decay": weight_decay, "momentum": momentum, "centered": centered}
        super().__init__(torch.optim.RMSprop, alpha=alpha, eps=eps, **options)


class LRSchedulerFactoryLinear(Part):
    """The rate falls to 0 over the steps of `sampling_config`, which by default is the experiment's."""

    def __init__(self, sampling_config: SamplingConfig | None = None) -> None:
        self.sampling_config = sampling_config


class AutoAlphaFactoryDefault(Part):
    """SAC learns the weight of the entropy, from 1 and at the rate `lr`."""

    def __init__(self, lr: float = 3e-4) -> None:
        self.lr = lr


class MaxActionScaled(Part):
    """A share of the largest action, measured from the middle of the action space."""

    def __init__(self, value: float) -> None:
        self.value = value


class MaxActionScaledGaussian(Part):
    """Gaussian action noise whose deviation is a share of the largest action."""

    def __init__(self, std_fraction: float) -> None:
        self.std_fraction = std_fraction
