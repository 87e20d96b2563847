"""MA-POCA's networks (Cohen et al. 2021): PPO's actor, and a critic that attends to all the agents of a group."""

from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.envs.structure import leaves
from canter.nets.extractors import BaseFeaturesExtractor
from canter.nets.memory import run_sequences
from canter.nets.mlagents.attention import HEADS, attend, small_linear
from canter.nets.mlagents.body import Encoder
from canter.nets.mlagents.layers import linear
from canter.nets.mlagents.policies import MLAgentsPolicy, MLAgentsRecurrentPolicy
from canter.nets.policies import BasePolicy
from canter.nets.recurrent import RNNStates
from canter.ops.recurrence import State
from canter.ops.schedules import Schedule
from canter.replay.tree import map_leaves


class GroupView(NamedTuple):
    """For each of a batch of decisions, the group of the agent that made it. That agent is member 0."""

    observations: Any
    """`[batch, member, ...]`, nested as the space is."""
    actions: Any
    """`[batch, member, entry]`, flat as distributions take them. Member 0's is not read."""
    present: Any
    """bool `[batch, member]`. The others are padding."""


class GroupEncoder(BaseFeaturesExtractor):
    """Its keywords are an `Encoder`'s. Goals are read as ordinary sensors. Called, it takes each agent to be alone."""

    _row_wise = True

    def __init__(self, observation_space: spaces.Space, action_space: spaces.Space, **network: Any) -> None:
        plain: dict[str, Any] = {"goal_conditioning_type": "none", "num_layers": 1}
        senses: Any = Encoder(observation_space, **network | plain)
        width, sensed = senses.features_dim, senses.layers[0].in_features
        if width % HEADS:
            raise ValueError(f"hidden_units must be a multiple of {HEADS}, for the heads of attention, not {width}.")
        super().__init__(observation_space, width)
        senses.layers = nn.Sequential()
        self.senses = senses
        parts: list[Any] = [leaf for _, leaf in leaves(action_space)]
        self._options = tuple(options for part in parts for options in _options_in(part))
        self.state = small_linear(sensed, width)
        self.state_and_action = small_linear(sensed + sum(max(each, 1) for each in self._options), width)
        self.attention = nn.ModuleList([small_linear(width, width) for _ in range(4)])
        self.layers = nn.Sequential()
        for _ in range(max(network.get("num_layers", 2), 1)):
            self.layers.extend([linear(width, width, gain=(8 * width) ** -0.5), nn.SiLU()])

    def forward(self, observations: Any) -> Tensor:
        embedded = self.state(self.senses(observations)).unsqueeze(1)
        return self._pooled(embedded, torch.ones_like(embedded[:, :, 0], dtype=torch.bool))

    def twice(self, observations: Any, actions: Tensor, present: Tensor) -> Tensor:
        """`[2 * batch, features]`: for the value from observations, then for the baseline with the mates' actions.

        :param observations: preprocessed, `[batch * member, ...]`.
        """
        sensed = self.senses(observations).unflatten(0, present.shape)
        states = self.state(sensed)
        acted = self.state_and_action(torch.cat([sensed[:, 1:], *self._one_hot(actions[:, 1:])], dim=2))
        embedded = torch.cat([states, torch.cat([states[:, :1], acted], dim=1)])
        return self._pooled(embedded, torch.cat([present, present]))

    def _pooled(self, embedded: Tensor, present: Tensor) -> Tensor:
        return self.layers(attend(embedded, present, list(self.attention)))

    def _one_hot(self, actions: Tensor) -> list[Tensor]:
        return [
            (entry == torch.arange(options, device=entry.device)).to(entry.dtype) if options else entry
            for entry, options in zip(actions.split(1, dim=2), self._options)
        ]


def _options_in(space: spaces.Space) -> list[int]:
    """Of each entry of an action, with 0 for one that is read as a number."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    return space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else [0] * spaces.flatdim(space)


class GroupSize(nn.Module):
    """Stands for the MLPs. It tells the critic's head the group's size, from -1 for none to 1 for the `largest` yet."""

    _row_wise = True
    largest: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.latent_dim_pi, self.latent_dim_vf = width, width + 1
        self.register_buffer("largest", torch.ones(()))

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return features, self.forward_critic(features)

    def forward_actor(self, features: Tensor) -> Tensor:
        return features

    def forward_critic(self, features: Tensor, sizes: Tensor | None = None) -> Tensor:
        sizes = torch.ones_like(features[:, :1]) if sizes is None else sizes
        return torch.cat([features, 2 * sizes / self.largest - 1], dim=1)


class POCAPolicy(MLAgentsPolicy):
    """It acts as `MLAgentsPolicy` does. Given no `GroupView`, its critic takes each agent to be alone."""

    _row_wise = True
    vf_features_extractor: Any
    mlp_extractor: Any

    def _build(self, lr_schedule: Schedule) -> None:
        if self.share_features_extractor:
            raise ValueError("MA-POCA's critic sees the whole group, so shared_critic must be False.")
        network = self.features_extractor_kwargs
        self.vf_features_extractor = GroupEncoder(self.observation_space, self.action_space, **network)
        super()._build(lr_schedule)

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = GroupSize(self.lstm_output_dim if self.is_recurrent else self.features_dim)  # type: ignore[arg-type]

    def group_features(self, view: GroupView) -> Tensor:
        """As `GroupEncoder.twice` lays them out."""
        rows = map_leaves(lambda leaf: leaf.flatten(0, 1), view.observations)
        encode: Any = lambda ready: self.vf_features_extractor.twice(ready, view.actions, view.present)  # noqa: E731
        return BasePolicy.extract_features(self, rows, encode)

    def group_estimates(self, hidden: Tensor, present: Tensor) -> Tensor:
        """From `group_features`, or what the memory has made of them: `[batch, (value, baseline), signal]`."""
        sizes = present.to(hidden.dtype).sum(dim=1, keepdim=True)
        estimates = self.value_net(self.mlp_extractor.forward_critic(hidden, torch.cat([sizes, sizes])))
        return torch.stack(estimates.chunk(2), dim=1)

    def evaluate_group(
        self, view: GroupView, actions: Tensor, states: RNNStates | None = None, action_masks: Any = None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """`group_estimates`, and the log-likelihoods and entropies of member 0's actions.

        :param states: with memory, of sequences in which no episode starts. `vf` has two layers: value and baseline.
        """
        own = map_leaves(lambda leaf: leaf[:, 0], view.observations)
        actor, critic = BasePolicy.extract_features(self, own, self.pi_features_extractor), self.group_features(view)
        if states is not None:
            actor = _remembered(actor, states.pi, self.lstm_actor)
            critic = _remembered(critic, tuple(part.flatten(0, 1)[None] for part in states.vf), self.lstm_critic)
        family = self._distribution(actor, action_masks)
        return self.group_estimates(critic, view.present), family.log_prob(actions), family.entropy()


def _remembered(features: Tensor, state: State, lstm: Any) -> Tensor:
    return run_sequences(features, state, torch.zeros_like(features[:, 0]), lstm)[0]


class POCARecurrentPolicy(POCAPolicy, MLAgentsRecurrentPolicy):  # type: ignore[misc]
    """The value and the baseline share the critic's LSTM, and each has a state of its own."""

    _row_wise = True
