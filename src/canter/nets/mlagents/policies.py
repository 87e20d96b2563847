"""PPO's policies on ML-Agents' networks."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.structure import leaves
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.mlagents.body import Encoder, update_normalizers
from canter.nets.mlagents.layers import linear, lstm, value_layer
from canter.nets.model import first_rate
from canter.nets.recurrent import RecurrentActorCriticPolicy, RNNStates
from canter.ops.recurrence import State
from canter.ops.schedules import Schedule

_MEAN_GAIN, _LOGIT_GAIN = 0.2, 0.1
_NETWORK = ("normalize", "hidden_units", "num_layers", "vis_encode_type", "goal_conditioning_type")


class Heads(NamedTuple):
    """What an actor makes of one step of each agent, before masks, sampling and squashing."""

    mean: Tensor | None
    std: Tensor | None
    logits: Tensor | None
    state: State


class MLAgentsPolicy(ActorCriticPolicy):
    """An `Encoder` each for actor and critic, straight under the heads. The other keywords are the `Encoder`'s.

    A continuous action is Gaussian, and the environment gets it clipped to [-3, 3], which is stretched to its Box.

    :param shared_critic: the critic is one more head on the actor's network.
    :param value_heads: the reward signals that the critic has an output for, if not just the extrinsic one.
    :param log_std_init: the first log standard deviation of continuous actions.
    :param normalize_images: divide uint8 images by 255.
    :param optimizer_class: built from the parameters, the learning rate and `optimizer_kwargs`.
    """

    _row_wise = True
    action_limit = 3.0
    value_heads: tuple[str, ...]
    _kept_arguments: ClassVar[tuple[str, ...]] = (
        "shared_critic",
        "value_heads",
        "log_std_init",
        "optimizer_class",
        "optimizer_kwargs",
    )

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        shared_critic: bool = False,
        value_heads: Sequence[str] = ("extrinsic",),
        log_std_init: float = 0.0,
        use_sde: bool = False,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **network: Any,
    ) -> None:
        if use_sde:
            raise ValueError("ML-Agents' networks explore with independent Gaussians, so use_sde must be False.")
        if unknown := sorted(set(network) - {*_NETWORK, "goals", "entity_lists"}):
            raise TypeError(
                f"{type(self).__name__} takes no {', '.join(unknown)}. Its network is set by {', '.join(_NETWORK)}."
            )
        vars(self)["value_heads"] = tuple(value_heads)  # which `_build` reads
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch=[],
            ortho_init=False,
            log_std_init=log_std_init,
            features_extractor_class=Encoder,
            features_extractor_kwargs=network,
            share_features_extractor=shared_critic,
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs or {},
            **self._memory_arguments(shared_critic),
        )
        self.shared_critic, self.normalize = shared_critic, bool(network.get("normalize"))

    def _memory_arguments(self, shared_critic: bool) -> dict[str, Any]:
        return {}

    def _build(self, lr_schedule: Schedule) -> None:
        self._build_mlp_extractor()
        width = self.mlp_extractor.latent_dim_pi
        self._build_action_net(width)
        parts = [leaf for _, leaf in leaves(self.action_space)]
        heads = [
            linear(width, spaces.flatdim(p), _MEAN_GAIN if isinstance(p, spaces.Box) else _LOGIT_GAIN) for p in parts
        ]
        with torch.no_grad():
            self.action_net.weight.copy_(torch.cat([head.weight for head in heads]))
            self.action_net.bias.zero_()
        self.value_net = value_layer(self.mlp_extractor.latent_dim_vf, len(self.value_heads))
        self.optimizer = self._make_optimizer(self.parameters(), lr_schedule)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = ("observation_space", "action_space", "normalize_images", *self._kept_arguments)
        kept = {name: getattr(self, name) for name in names}
        return kept | self.features_extractor_kwargs | {"lr_schedule": first_rate(getattr(self, "optimizer", None))}

    def update_normalization(self, observations: Any) -> None:
        """Adds a batch of observations, as arrays, to the statistics of `normalize=True`."""
        update_normalizers(self, observations)


class MLAgentsRecurrentPolicy(MLAgentsPolicy, RecurrentActorCriticPolicy):  # type: ignore[misc]
    """`MLAgentsPolicy` with an LSTM between each `Encoder` and its heads.

    :param memory_size: of the hidden and cell states together.
    """

    _row_wise = True
    _kept_arguments = (*MLAgentsPolicy._kept_arguments, "memory_size")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        memory_size: int = 128,
        **arguments: Any,
    ) -> None:
        self.memory_size = memory_size
        super().__init__(observation_space, action_space, lr_schedule, **arguments)

    def _memory_arguments(self, shared_critic: bool) -> dict[str, Any]:
        width = max(self.memory_size // 2, 1)  # `lstm` refuses what is too small
        return {"lstm_hidden_size": width, "shared_lstm": shared_critic, "enable_critic_lstm": not shared_critic}

    def _make_memory(self) -> nn.Module:
        return lstm(self.features_dim, self.memory_size)

    def _remember(self, obs: Any, states: RNNStates, starts: Tensor) -> tuple[tuple[Tensor, Tensor], RNNStates]:
        (actor, critic), following = super()._remember(obs, states, starts)
        return (actor, actor if self.shared_critic else critic), following  # here the value loss does reach the LSTM
