"""The policies of TD3 and DDPG: a deterministic actor, critics, and a slow copy of each."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.spaces import get_action_dim
from canter.legacy import guide_module
from canter.nets.actor_and_critic import ActorAndCritic
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import NetArch, create_mlp
from canter.nets.model import default_extractor, is_stock_extractor
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule


class Actor(BasePolicy):
    """Features extractor -> MLP -> tanh: the action, scaled to [-1, 1]."""

    _row_wise = True
    _kept_arguments = ("net_arch", "features_extractor", "features_dim", "activation_fn", "layer_norm")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        net_arch: list[int],
        features_extractor: BaseFeaturesExtractor,
        features_dim: int,
        activation_fn: type[nn.Module] = nn.ReLU,
        normalize_images: bool = True,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor=features_extractor,
            normalize_images=normalize_images,
            squash_output=True,
        )
        self.net_arch, self.features_dim = net_arch, features_dim
        self.activation_fn, self.layer_norm = activation_fn, layer_norm
        sizes = features_dim, get_action_dim(action_space), net_arch
        self.mu = nn.Sequential(*create_mlp(*sizes, activation_fn, squash_output=True, layer_norm=layer_norm))

    def forward(self, obs: Any) -> Tensor:
        return self.mu(self.extract_features(obs, self.features_extractor))

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self(observation)


class TD3Policy(ActorAndCritic):
    """See `ActorAndCritic`. By default `net_arch` is `[400, 300]`, and `[256, 256]` after `NatureCNN`."""

    _row_wise = True
    _targets = ("actor", "critic")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Box,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        n_critics: int = 2,
        share_features_extractor: bool = False,
        *,
        layer_norm: bool = False,
        n_signals: int = 1,
    ) -> None:
        if net_arch is None:
            net_arch = [256, 256] if is_stock_extractor(features_extractor_class, NatureCNN) else [400, 300]
        super().__init__(
            observation_space,
            action_space,
            net_arch,
            activation_fn,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images,
            optimizer_class,
            optimizer_kwargs,
            n_critics,
            share_features_extractor,
            layer_norm,
            n_signals,
        )
        self._build(lr_schedule)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Actor:
        return self._make_part(Actor, self.actor_kwargs, features_extractor)

    def forward(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self._predict(observation, deterministic=deterministic)

    def _predict(self, observation: Any, deterministic: bool = False) -> Tensor:
        return self.actor(observation)


MlpPolicy = TD3Policy


@default_extractor(NatureCNN)
class CnnPolicy(TD3Policy):
    """`TD3Policy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(TD3Policy):
    """`TD3Policy` for Dict and Tuple observations."""

    _row_wise = True


guide_module(__name__)
