"""The policy of CrossQ: SAC's networks with batch renormalisation before each linear layer, and no slow copy."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from gymnasium import spaces
from torch import nn

from canter.nets.batch_renorm import BatchRenorm1d
from canter.nets.critics import ContinuousCritic
from canter.nets.extractors import BaseFeaturesExtractor, FlattenExtractor
from canter.nets.layers import NetArch
from canter.ops.schedules import Schedule
from canter.sac import actors
from canter.sac.actors import LOG_STD_MAX, LOG_STD_MIN
from canter.sac.policies import BaseSACPolicy

__all__ = ["LOG_STD_MAX", "LOG_STD_MIN", "Actor", "CrossQCritic", "CrossQPolicy", "MlpPolicy", "using_batch_statistics"]

_RENORM = ("batch_norm", "batch_norm_momentum", "batch_norm_eps", "renorm_warmup_steps")


class _Renormalised(nn.Module):
    def _keep_renorm(self, batch_norm: bool, momentum: float, eps: float, warmup_steps: int) -> None:
        self.batch_norm, self.batch_norm_momentum = batch_norm, momentum
        self.batch_norm_eps, self.renorm_warmup_steps = eps, warmup_steps

    def _renorms(self) -> list[Any]:
        """What makes the layer that goes before each linear one, if any does."""
        options: dict[str, Any] = {"momentum": self.batch_norm_momentum, "eps": self.batch_norm_eps}
        return [partial(BatchRenorm1d, warmup_steps=self.renorm_warmup_steps, **options)] if self.batch_norm else []

    def set_bn_training_mode(self, mode: bool) -> None:
        """Whether the renormalising layers use and learn from each batch's statistics."""
        for module in self.modules():
            if isinstance(module, BatchRenorm1d):
                module.training = mode


@contextlib.contextmanager
def using_batch_statistics(network: Any) -> Iterator[None]:
    """For a network whose renormalising layers are otherwise on their running statistics."""
    network.set_bn_training_mode(True)
    try:
        yield
    finally:
        network.set_bn_training_mode(False)


class Actor(actors.Actor, _Renormalised):
    """SAC's actor. See `CrossQPolicy` for the other options."""

    _row_wise = True
    _kept_arguments = (*actors.Actor._kept_arguments, *_RENORM)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        use_sde: bool = False,
        log_std_init: float = -3,
        full_std: bool = True,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        normalize_images: bool = True,
        batch_norm: bool = True,
        batch_norm_momentum: float = 0.01,
        batch_norm_eps: float = 0.001,
        renorm_warmup_steps: int = 100_000,
        *,
        layer_norm: bool = False,
    ) -> None:
        self._keep_renorm(batch_norm, batch_norm_momentum, batch_norm_eps, renorm_warmup_steps)
        network = net_arch, features_extractor, features_dim, activation_fn
        noise: Any = use_sde, log_std_init, full_std, use_expln, clip_mean, normalize_images
        super().__init__(observation_space, action_space, *network, *noise, layer_norm=layer_norm)

    def _hidden_layers(self, **options: Any) -> list[nn.Module]:
        last = [make(self.net_arch[-1]) for make in self._renorms()] if self.net_arch else []
        return super()._hidden_layers(pre_linear_modules=self._renorms(), **options) + last


class CrossQCritic(ContinuousCritic, _Renormalised):
    """SAC's critics. See `CrossQPolicy` for the other options."""

    _row_wise = True
    _kept_arguments = (*ContinuousCritic._kept_arguments, *_RENORM)

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        n_critics: int = 2,
        share_features_extractor: bool = True,
        batch_norm: bool = True,
        batch_norm_momentum: float = 0.01,
        batch_norm_eps: float = 0.001,
        renorm_warmup_steps: int = 100_000,
        *,
        layer_norm: bool = False,
    ) -> None:
        self._keep_renorm(batch_norm, batch_norm_momentum, batch_norm_eps, renorm_warmup_steps)
        network = net_arch, features_extractor, features_dim, activation_fn, normalize_images
        super().__init__(
            observation_space, action_space, *network, n_critics, share_features_extractor, layer_norm=layer_norm
        )

    def _mlp(self, inputs: int, outputs: int, **options: Any) -> nn.Module:
        return super()._mlp(inputs, outputs, pre_linear_modules=self._renorms(), **options)


class CrossQPolicy(BaseSACPolicy):
    """See `ActorAndCritic` and SAC's `Actor`. By default the actor has two layers of 256 and each critic two of 1024,
    and Adam has `betas=(0.5, 0.999)`.

    :param batch_norm: whether to renormalise at all.
    :param batch_norm_momentum: the share of each batch in the running statistics.
    :param batch_norm_eps: added to each variance.
    :param renorm_warmup_steps: gradient steps of plain batch normalisation before the correction starts.
    """

    _row_wise = True
    _targets = ()

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        batch_norm: bool = True,
        batch_norm_momentum: float = 0.01,
        batch_norm_eps: float = 0.001,
        renorm_warmup_steps: int = 100_000,
        use_sde: bool = False,
        log_std_init: float = -3,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        *,
        layer_norm: bool = False,
    ) -> None:
        if optimizer_kwargs is None and optimizer_class in (torch.optim.Adam, torch.optim.AdamW):
            optimizer_kwargs = {"betas": (0.5, 0.999)}
        super().__init__(
            observation_space,
            action_space,
            {"pi": [256, 256], "qf": [1024, 1024]} if net_arch is None else net_arch,
            activation_fn,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images,
            optimizer_class,
            optimizer_kwargs,
            n_critics,
            share_features_extractor,
            layer_norm,
        )
        self._configure_sde(use_sde, log_std_init, use_expln, clip_mean)
        self.batch_norm_params = dict(
            zip(_RENORM, (batch_norm, batch_norm_momentum, batch_norm_eps, renorm_warmup_steps))
        )
        self.actor_kwargs |= self.batch_norm_params
        self.critic_kwargs |= self.batch_norm_params
        self._build(lr_schedule)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self.batch_norm_params

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        return self._make_part(Actor, self.actor_kwargs, features_extractor)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> CrossQCritic:
        return self._make_part(CrossQCritic, self.critic_kwargs, features_extractor)

    def set_training_mode(self, mode: bool) -> None:
        """The renormalising layers stay on their running statistics: an update switches them for single passes."""
        super().set_training_mode(mode)
        if mode:
            self.actor.set_bn_training_mode(False)
            self.critic.set_bn_training_mode(False)


MlpPolicy = CrossQPolicy
