"""The policies of SAC: a stochastic actor, critics, and their slow copy."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.structure import is_nested
from canter.legacy import guide_module
from canter.nets.actor_and_critic import ActorAndCritic
from canter.nets.critics import ContinuousCritic, DiscreteCritic
from canter.nets.distributions import Distribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import NetArch
from canter.nets.mlagents import Heads
from canter.nets.model import default_extractor
from canter.nets.padding import acts_row_by_row
from canter.ops.recurrence import State
from canter.ops.schedules import Schedule
from canter.sac.actors import LOG_STD_MAX, LOG_STD_MIN, Actor, DiscreteActor
from canter.sac.mixed import MixedActor, MixedCritic

__all__ = [
    "LOG_STD_MAX",
    "LOG_STD_MIN",
    "Actor",
    "BaseSACPolicy",
    "CnnPolicy",
    "MlpPolicy",
    "MultiInputPolicy",
    "SACPolicy",
]


class BaseSACPolicy(ActorAndCritic):
    """An `ActorAndCritic` whose actor samples."""

    def _configure_sde(self, use_sde: bool, log_std_init: float, use_expln: bool, clip_mean: float) -> None:
        self._sde = {"use_sde": use_sde, "log_std_init": log_std_init, "use_expln": use_expln, "clip_mean": clip_mean}
        if isinstance(self.action_space, spaces.Box):
            self.actor_kwargs |= self._sde
        elif is_nested(self.action_space):
            self.action_limit = MixedActor.action_limit

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return super()._get_constructor_parameters() | self._sde

    def _is_mixed(self) -> bool:
        return isinstance(self.action_space, spaces.MultiDiscrete) or is_nested(self.action_space)

    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        cls = DiscreteActor if isinstance(self.action_space, spaces.Discrete) else Actor
        return self._make_part(MixedActor if self._is_mixed() else cls, self.actor_kwargs, features_extractor)

    def reset_noise(self, batch_size: int = 1) -> None:
        """Draws new gSDE weights for this many environments."""
        self.actor.reset_noise(batch_size=batch_size)

    def _predict(self, observation: Any, deterministic: bool = False, action_masks: Tensor | None = None) -> Tensor:
        return self.actor(observation, deterministic, *[] if action_masks is None else [action_masks])

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        actor = self.actor
        if isinstance(actor, MixedActor):
            return actor.distribution_at(actor._latent(obs), masks).snapshot()
        if isinstance(actor, DiscreteActor):
            return actor.action_dist.proba_distribution(actor.log_probs(obs, masks)).snapshot()
        *parameters, more = actor.get_action_dist_params(obs)
        return actor.action_dist.proba_distribution(*parameters, **more).snapshot()

    def heads(self, obs: Any, state: State = ()) -> Heads:
        """What the actor makes of a batch before masks, sampling and `squash`, for a file that does those itself."""
        actor = self.actor
        if isinstance(actor, DiscreteActor):
            return Heads(None, None, actor.action_net(actor._latent(obs)), state)
        if isinstance(actor, MixedActor):
            means, log_std, logits = actor.read_heads(actor._latent(obs))
            return Heads(means, None if log_std is None else log_std.exp(), logits, state)
        means, log_std, more = actor.get_action_dist_params(obs)
        if "latent_sde" not in more:
            return Heads(means, log_std.exp(), None, state)
        variance = more["latent_sde"].square() @ actor.get_std().square()
        return Heads(means, (variance + actor.action_dist.epsilon).sqrt(), None, state)

    @staticmethod
    def squash(actions: Tensor) -> Tensor:
        return actions.tanh()

    def _can_pad(self, deterministic: bool) -> bool:
        family = getattr(self.actor, "action_dist", None)
        return super()._can_pad(deterministic) and acts_row_by_row(family, deterministic)


class SACPolicy(BaseSACPolicy):
    """See `ActorAndCritic` and `Actor`. By default `net_arch` is `[256, 256]`."""

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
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
        n_critics: int = 2,
        share_features_extractor: bool = False,
        *,
        layer_norm: bool = False,
        n_signals: int = 1,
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
            n_signals,
        )
        self._configure_sde(use_sde, log_std_init, use_expln, clip_mean)
        self._build(lr_schedule)

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> ContinuousCritic:
        cls = DiscreteCritic if isinstance(self.action_space, spaces.Discrete) else ContinuousCritic
        return self._make_part(MixedCritic if self._is_mixed() else cls, self.critic_kwargs, features_extractor)


MlpPolicy = SACPolicy


@default_extractor(NatureCNN)
class CnnPolicy(SACPolicy):
    """`SACPolicy` for images."""

    _row_wise = True


@default_extractor(CombinedExtractor)
class MultiInputPolicy(SACPolicy):
    """`SACPolicy` for Dict and Tuple observations."""

    _row_wise = True


guide_module(__name__)
