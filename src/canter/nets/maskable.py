"""`ActorCriticPolicy` with the argument order and the action heads of sb3-contrib's maskable policies."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.nets.actor_critic import ActorCriticPolicy, Judgement
from canter.nets.distributions import Distribution
from canter.nets.distributions.maskable import make_masked_proba_distribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import NetArch
from canter.nets.model import default_extractor
from canter.ops.schedules import Schedule

_FOR_CONTINUOUS_ACTIONS = ("use_sde", "log_std_init", "full_std", "use_expln", "squash_output")


class MaskableActorCriticPolicy(ActorCriticPolicy):
    """The arguments are those of `ActorCriticPolicy`, which takes masks too, but only by keyword."""

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        ortho_init: bool = True,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            ortho_init,
            features_extractor_class=features_extractor_class,
            features_extractor_kwargs=features_extractor_kwargs,
            share_features_extractor=share_features_extractor,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            layer_norm=layer_norm,
        )

    def _make_distribution(self) -> Distribution:
        return make_masked_proba_distribution(self.action_space)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        arguments = super()._get_constructor_parameters()
        return {name: value for name, value in arguments.items() if name not in _FOR_CONTINUOUS_ACTIONS}

    def forward(self, obs: Any, deterministic: bool = False, action_masks: Any = None) -> tuple[Tensor, ...]:
        return super().forward(obs, deterministic, action_masks=action_masks)

    def evaluate_actions(self, obs: Any, actions: Tensor, action_masks: Any = None) -> Judgement:
        return super().evaluate_actions(obs, actions, action_masks=action_masks)

    def get_distribution(self, obs: Any, action_masks: Any = None) -> Distribution:
        return super().get_distribution(obs, action_masks=action_masks)

    def _predict(self, observation: Any, deterministic: bool = False, action_masks: Any = None) -> Tensor:
        return super()._predict(observation, deterministic, action_masks=action_masks)

    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        return super().predict(observation, state, episode_start, deterministic, action_masks=action_masks)


@default_extractor(NatureCNN)
class MaskableActorCriticCnnPolicy(MaskableActorCriticPolicy):
    """`MaskableActorCriticPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MaskableMultiInputActorCriticPolicy(MaskableActorCriticPolicy):
    """`MaskableActorCriticPolicy` for Dict and Tuple observations."""

    _row_wise = True
