"""SAC's policy on ML-Agents' networks, with or without memory."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.nn import functional

from canter import replay
from canter.data.replay.windows import Windows
from canter.envs.structure import leaves
from canter.nets.critics import BySignal, signal_count
from canter.nets.distributions import Distribution
from canter.nets.mlagents import Body, Encoder, Heads, linear, update_normalizers
from canter.nets.model import BaseModel, first_rate
from canter.nets.recurrent import RecurrentActorCriticPolicy
from canter.ops.recurrence import State, lstm_cell
from canter.ops.schedules import Schedule
from canter.sac.mixed import ActionLayout, BaseMixedActor, BaseMixedCritic
from canter.sac.policies import BaseSACPolicy

_GAUSSIAN_GAIN, _LOGIT_GAIN = 0.2, 0.1


class WindowBody(Body):
    """A `Body` that can also read `Windows`, in which the state is replaced here and there, and not only cleared."""

    _row_wise = True
    lstm: Any

    def _drives(self, obs: Any) -> Tensor:
        lstm = self.lstm
        hidden = self.encoder(self._encoding.apply(obs, True))
        return functional.linear(hidden, lstm.weight_ih_l0, lstm.bias_ih_l0 + lstm.bias_hh_l0)

    def _advance(self, drives: Tensor, state: State) -> State:
        return lstm_cell(drives, functional.linear(state[0], self.lstm.weight_hh_l0), state)

    def step(self, obs: Any, memory: Tensor) -> State:
        """The hidden and cell states after one step of each row, from `memory`, which has the two side by side."""
        return self._advance(self._drives(obs), memory.chunk(2, dim=1))

    def read(self, obs: Any, place: int) -> Tensor:
        """The output for each row of a batch from the replay buffer.

        :param place: of this network's state, among those in a stored memory.
        """
        if self.lstm is None:
            return self(obs)[0]
        if not isinstance(obs, Windows):
            raise TypeError("A network with memory learns from the batches of a WindowReplayBuffer, and no others.")

        def step(state: State, now: State) -> tuple[State, State]:
            drive, restarts, *stored = now
            state = self._advance(drive, tuple([torch.where(restarts, *pair) for pair in zip(stored, state)]))
            return state, state

        stored = obs.memories.narrow(2, place * self.memory_size, self.memory_size).chunk(2, dim=2)
        drives = self._drives(obs.observations).unflatten(0, obs.restarts.shape[:2])
        steps = tuple([part.transpose(0, 1) for part in (drives, obs.restarts, *stored)])
        first = tuple([part[:, 0] for part in stored])
        _, states = replay.scan(step, first, steps, parameters=[self.lstm.weight_hh_l0])
        state = tuple([part.transpose(0, 1).flatten(0, 1) for part in states])
        return (state if obs.following is None else self._advance(self._drives(obs.following), state))[0]


class BodyActor(BaseMixedActor):
    """:param network: the arguments of its `Body`."""

    _row_wise = True
    _kept_arguments = ("network",)

    def __init__(
        self, observation_space: spaces.Space, action_space: spaces.Space, network: dict[str, Any], **arguments: Any
    ) -> None:
        is_box = isinstance(action_space, spaces.Box)
        super().__init__(observation_space, action_space, squash_output=is_box, **arguments)
        self.network, self.body = network, WindowBody(observation_space, **network)
        width = self.body.output_size
        self._make_heads(width)
        gains = [_GAUSSIAN_GAIN if isinstance(leaf, spaces.Box) else _LOGIT_GAIN for _, leaf in leaves(action_space)]
        with torch.no_grad():
            for rows, gain in zip(self.action_net.weight.split(self.layout.outputs), gains):
                rows.copy_(linear(width, len(rows), gain).weight)
            self.action_net.bias.zero_()
        if self.log_std is not None:
            self.log_std = linear(width, self.layout.continuous, _GAUSSIAN_GAIN)

    def _latent(self, obs: Any) -> Tensor:
        return self.body.read(obs, 0)


class _QNetwork(nn.Module):
    """With memory, the continuous entries come in after the LSTM, through a layer of their own.

    Before it, an action that is only being tried out for the actor would change what the later steps remember.
    """

    _row_wise = True

    def __init__(
        self, observation_space: spaces.Space, layout: ActionLayout, network: dict[str, Any], n_signals: int
    ) -> None:
        super().__init__()
        late = layout.continuous if network.get("memory_size") else 0
        self.body = WindowBody(observation_space, extra_inputs=layout.continuous - late, **network)
        width = self.body.encoder.features_dim if late else self.body.output_size
        self.mixer = nn.Sequential(linear(self.body.output_size + late, width), nn.SiLU()) if late else None
        self.head = linear(width, n_signals * (sum(layout.branches) or 1), init="xavier")
        self.by_signal = BySignal(n_signals) if n_signals > 1 else None

    def forward(self, obs: Any, continuous: Any, place: int) -> Tensor:
        if self.body.lstm is None:
            values = self.head(self.body(obs, extra=continuous)[0])
        else:
            hidden = self.body.read(obs, place)
            values = self.head(hidden if self.mixer is None else self.mixer(torch.cat([hidden, continuous], dim=1)))
        return values if self.by_signal is None else self.by_signal(values)


class BodyCritic(BaseMixedCritic, BaseModel):
    """`n_critics` networks that share nothing."""

    _row_wise = True
    _kept_arguments = ("network", "n_critics", "n_signals")

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        network: dict[str, Any],
        n_critics: int,
        n_signals: int = 1,
        **arguments: Any,
    ) -> None:
        if n_critics < 1:
            raise ValueError(f"n_critics must be at least 1, not {n_critics}.")
        super().__init__(observation_space, action_space, **arguments)
        self.network, self.n_critics, self.layout = network, n_critics, ActionLayout(action_space)
        self.n_signals = n_signals
        self.q_networks: Any = nn.ModuleList(
            [_QNetwork(observation_space, self.layout, network, n_signals) for _ in range(n_critics)]
        )

    def tables(self, obs: Any, continuous: Tensor | None) -> list[Tensor]:
        return [network(obs, continuous, 1 + number) for number, network in enumerate(self.q_networks)]


class MLAgentsSACPolicy(BaseSACPolicy):
    """A `Body` for the actor and one for each critic. The other keywords are the `Encoder`'s.

    :param memory_size: of the hidden and cell states of each network's LSTM; 0 for none.
    :param n_critics: how many critics learn side by side.
    :param n_signals: how many reward signals each has values for. A model passes this itself.
    :param optimizer_class: built from the parameters, the learning rate and `optimizer_kwargs`.
    """

    _row_wise = True

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        *,
        memory_size: int = 0,
        n_critics: int = 2,
        n_signals: int = 1,
        use_sde: bool = False,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        **network: Any,
    ) -> None:
        if use_sde:
            raise ValueError("ML-Agents' networks explore with independent Gaussians, so use_sde must be False.")
        body: tuple[list[int], Any, Any, Any, bool] = [], nn.SiLU, Encoder, network, True
        super().__init__(
            observation_space,
            action_space,
            *body,
            optimizer_class,
            optimizer_kwargs,
            n_critics,
            False,
            False,
            n_signals,
        )
        self.memory_size, self.normalize = memory_size, bool(network.get("normalize"))
        self.is_recurrent = bool(memory_size)  # type: ignore[misc]
        self.action_limit, self._network = 1.0, network | {"memory_size": memory_size}
        self._build(lr_schedule)

    @staticmethod
    def stored_memory_size(policy_kwargs: dict[str, Any]) -> int:
        """The width of the memory that `explore` carries: the actor's state, and then each critic's."""
        return policy_kwargs.get("memory_size", 0) * (1 + policy_kwargs.get("n_critics", 2))

    def make_actor(self, features_extractor: Any = None) -> BodyActor:
        return BodyActor(self.observation_space, self.action_space, self._network)

    def make_critic(self, features_extractor: Any = None) -> BodyCritic:
        return BodyCritic(self.observation_space, self.action_space, self._network, self.n_critics, self.n_signals)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        names = "observation_space", "action_space", "n_critics", "optimizer_class", "optimizer_kwargs"
        rate = {"lr_schedule": first_rate(self.actor.optimizer)}
        return {name: getattr(self, name) for name in names} | self._network | rate | signal_count(self.n_signals)

    def update_normalization(self, observations: Any) -> None:
        """Adds a batch of observations, as arrays, to the statistics of `normalize=True`, in every network."""
        update_normalizers(self, observations)

    def explore(self, obs: Any, deterministic: bool, masks: Tensor | None, memory: Tensor | None) -> tuple[Any, Any]:
        """Flat actions and the next memory, [batch, stored_memory_size], while collecting.

        The critics watch too, so that in an update each can take up a window from a state of its own.
        """
        if memory is None:
            return self.actor(obs, deterministic, masks), None
        bodies = [self.actor.body, *[network.body for network in self.critic.q_networks]]
        states = [body.step(obs, own) for body, own in zip(bodies, memory.split(self.memory_size, dim=1))]
        actions = self.actor.distribution_at(states[0][0], masks).get_actions(deterministic)
        return actions, torch.cat([part for state in states for part in state], dim=1)

    # `predict` and exported files need the actor's state alone

    def initial_state(self, rows: int) -> State:
        return self.actor.body.initial_state(rows)

    def _recall(self, state: Any, episode_start: Any, rows: int) -> tuple[np.ndarray, ...]:
        recall: Any = RecurrentActorCriticPolicy._recall
        return recall(self, state, episode_start, rows) if self.is_recurrent else ()

    def heads(self, obs: Any, state: State = ()) -> Heads:
        latent, state = self.actor.body(obs, state)
        means, log_std, logits = self.actor.read_heads(latent)
        return Heads(means, None if log_std is None else log_std.exp(), logits, state)

    def choose(
        self,
        obs: Any,
        deterministic: bool = False,
        masks: Tensor | None = None,
        state: State = (),
        episode_starts: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        latent, state = self.actor.body(obs, state, episode_starts)
        return self.actor.distribution_at(latent, masks).get_actions(deterministic), state

    def _predict_step(self, observation: Any, deterministic: bool, masks: Tensor | None, *memory: Any) -> Any:
        if not memory:
            return super()._predict_step(observation, deterministic, masks)
        return self.choose(observation, deterministic, masks, memory[1:], memory[0])

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        return self.actor.distribution_at(self.actor.body(obs, memory[1:], *memory[:1])[0], masks).snapshot()
