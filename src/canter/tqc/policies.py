"""The policies of TQC: SAC's actor, with critics that give quantiles."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_action_dim
from canter.nets.critics import ContinuousCritic
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import NetArch
from canter.nets.model import default_extractor
from canter.ops.schedules import Schedule
from canter.sac.actors import LOG_STD_MAX, LOG_STD_MIN, Actor
from canter.sac.policies import BaseSACPolicy

__all__ = ["LOG_STD_MAX", "LOG_STD_MIN", "Actor", "CnnPolicy", "Critic", "MlpPolicy", "MultiInputPolicy", "TQCPolicy"]


class Critic(ContinuousCritic):
    """Each of its MLPs gives `n_quantiles` quantiles of the return."""

    _row_wise = True
    _kept_arguments = (*ContinuousCritic._kept_arguments, "n_quantiles")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        n_quantiles: int = 25,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        *,
        layer_norm: bool = False,
    ) -> None:
        if n_quantiles < 1:
            raise ValueError(f"n_quantiles must be at least 1, not {n_quantiles}.")
        self.n_quantiles, self.quantiles_total = n_quantiles, n_quantiles * n_critics
        network = net_arch, features_extractor, features_dim, activation_fn, normalize_images
        super().__init__(
            observation_space, action_space, *network, n_critics, share_features_extractor, layer_norm=layer_norm
        )

    def _make_network(self) -> nn.Module:
        return self._mlp(self.features_dim + get_action_dim(self.action_space), self.n_quantiles)

    def forward(self, obs: Any, action: Tensor) -> Tensor:
        """[batch, critic, quantile]."""
        return torch.stack(super().forward(obs, action), dim=1)


class TQCPolicy(BaseSACPolicy):
    """See `ActorAndCritic` and `Actor`. By default `net_arch` is `[256, 256]`.

    :param n_quantiles: how many each critic gives.
    """

    _row_wise = True
    _kept_arguments = (*BaseSACPolicy._kept_arguments, "n_quantiles")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        use_sde: bool = False,
        log_std_init: float = -3,
        use_expln: bool = False,
        clip_mean: float = 2.0,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_quantiles: int = 25,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            [256, 256] if net_arch is None else net_arch,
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
        self.n_quantiles = self.critic_kwargs["n_quantiles"] = n_quantiles
        self._build(lr_schedule)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Critic:
        return self._make_part(Critic, self.critic_kwargs, features_extractor)


MlpPolicy = TQCPolicy


@default_extractor(NatureCNN)
class CnnPolicy(TQCPolicy):
    """`TQCPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(TQCPolicy):
    """`TQCPolicy` for Dict and Tuple observations."""

    _row_wise = True
