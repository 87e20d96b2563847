"""The base of policies whose actor and critic are separate networks, each with its own optimizer."""

from abc import abstractmethod
from typing import Any, ClassVar

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.nets.critics import ContinuousCritic, signal_count
from canter.nets.extractors import BaseFeaturesExtractor, LayeredExtractor
from canter.nets.layers import NetArch, get_actor_critic_arch
from canter.nets.model import first_rate
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule


class ActorAndCritic(BasePolicy):
    """A subclass adds its own options to `actor_kwargs` and `critic_kwargs`, and then calls `_build`.

    :param net_arch: hidden widths for both networks, or `dict(pi=[...], qf=[...])`.
    :param n_critics: how many critics learn side by side.
    :param share_features_extractor: the critic reads the actor's features, which the actor's loss alone trains.
        A `LayeredExtractor` is trained by the critic's instead.
    :param layer_norm: normalise each hidden layer before its activation.
    :param n_signals: how many reward signals each critic has values for. A model passes this itself.
    """

    _kept_arguments: ClassVar[tuple[str, ...]] = (
        *("net_arch", "activation_fn", "n_critics", "share_features_extractor", "layer_norm"),
        *("features_extractor_class", "features_extractor_kwargs", "optimizer_class", "optimizer_kwargs"),
    )
    _targets: ClassVar[tuple[str, ...]] = ("critic",)
    """The networks that have a slow copy."""
    actor: Any
    critic: Any
    critic_target: Any
    n_signals = 1

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        net_arch: NetArch,
        activation_fn: type[nn.Module],
        features_extractor_class: type[BaseFeaturesExtractor],
        features_extractor_kwargs: dict[str, Any] | None,
        normalize_images: bool,
        optimizer_class: type[torch.optim.Optimizer],
        optimizer_kwargs: dict[str, Any] | None,
        n_critics: int,
        share_features_extractor: bool,
        layer_norm: bool,
        n_signals: int = 1,
    ) -> None:
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class,
            features_extractor_kwargs,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self.net_arch, self.activation_fn, self.layer_norm = net_arch, activation_fn, layer_norm
        self.n_critics, self.share_features_extractor = n_critics, share_features_extractor
        actor_arch, critic_arch = get_actor_critic_arch(net_arch)
        shared = ("observation_space", "action_space", "activation_fn", "normalize_images")
        self.net_args = {name: getattr(self, name) for name in shared} | {"net_arch": actor_arch}
        if layer_norm:  # only then, so that a user's network with Stable-Baselines3's arguments can take these
            self.net_args["layer_norm"] = True
        self.actor_kwargs = dict(self.net_args)
        self.critic_kwargs = dict(
            self.net_args, net_arch=critic_arch, n_critics=n_critics, share_features_extractor=share_features_extractor
        )
        self.n_signals = n_signals
        self.critic_kwargs |= signal_count(n_signals)

    @abstractmethod
    def make_actor(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """A new actor, on the given extractor or one of its own."""

    def make_critic(self, features_extractor: BaseFeaturesExtractor | None = None) -> Any:
        """A new critic, on the given extractor or one of its own."""
        return self._make_part(ContinuousCritic, self.critic_kwargs, features_extractor)

    def _build(self, lr_schedule: Schedule) -> None:
        def features_of(actor: Any) -> BaseFeaturesExtractor | None:
            return actor.features_extractor if self.share_features_extractor else None

        self.actor = self.make_actor()
        if "actor" in self._targets:
            self.actor_target = self.make_actor()
        self.critic = self.make_critic(features_extractor=features_of(self.actor))
        if "critic" in self._targets:
            extractor = features_of(self.actor_target) if "actor" in self._targets else None
            self.critic_target = self.make_critic(features_extractor=extractor)
        for name in self._targets:
            target = getattr(self, f"{name}_target")
            target.load_state_dict(getattr(self, name).state_dict())
            target.set_training_mode(False)

        # A shared extractor gets no gradient from the critic. Stable-Baselines3's optimizers list it only for TD3.
        actors = set() if "actor" in self._targets else set(self.actor.parameters())
        critics: set[nn.Parameter] = set()
        if isinstance(shared := features_of(self.actor), LayeredExtractor):  # which is the critic's to train
            actors, critics = set(), set(shared.parameters())
        own = [parameter for parameter in self.actor.parameters() if parameter not in critics]
        self.actor.optimizer = self._make_optimizer(own, lr_schedule)
        own = [parameter for parameter in self.critic.parameters() if parameter not in actors]
        self.critic.optimizer = self._make_optimizer(own, lr_schedule)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        rate = {"lr_schedule": first_rate(self.actor.optimizer)}
        return super()._get_constructor_parameters() | rate | signal_count(self.n_signals)

    def forward(self, obs: Any, deterministic: bool = False) -> Tensor:
        return self._predict(obs, deterministic=deterministic)

    def set_training_mode(self, mode: bool) -> None:
        """Switches the actor and the critic. Their slow copies always evaluate."""
        networks = self._modules
        networks["actor"].set_training_mode(mode)  # type: ignore[union-attr, operator]
        networks["critic"].set_training_mode(mode)  # type: ignore[union-attr, operator]
        vars(self)["training"] = mode
