"""Actor-critic policies with a memory: features -> an LSTM or a GRU -> the MLPs and heads."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter.nets.actor_critic import ActorCriticPolicy, Judgement
from canter.nets.distributions import DistFn, Distribution
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.layers import MlpExtractor, NetArch
from canter.nets.memory import LayerNormLSTM, run_sequences
from canter.nets.model import default_extractor
from canter.nets.policies import BasePolicy, masking
from canter.ops.recurrence import State
from canter.ops.schedules import Schedule


class RNNStates(NamedTuple):
    """The memories of actor and critic. Each is `(hidden, cell)`, or `(hidden,)` for a GRU: `[layers, rows, size]`."""

    pi: Any
    vf: Any


def paired(parts: Sequence[Any]) -> RNNStates:
    """From the actor's parts, followed by the critic's."""
    return RNNStates(tuple(parts[: len(parts) // 2]), tuple(parts[len(parts) // 2 :]))


def blank_state(policy: Any, rows: int, parts: int) -> State:
    memory, like = policy.lstm_actor, next(policy.parameters())
    widths = [getattr(memory, "proj_size", 0) or memory.hidden_size, memory.hidden_size]
    return tuple(like.new_zeros(memory.num_layers, rows, width) for width in widths[:parts])


class RecurrentActorCriticPolicy(ActorCriticPolicy):
    """A batch is `[sequence * time, ...]`, with as many sequences as the states have rows: when acting, one step each.

    The arguments not listed here are `ActorCriticPolicy`'s.

    :param lstm_hidden_size: the width of each recurrent layer.
    :param n_lstm_layers: how many are stacked.
    :param shared_lstm: the critic reads the actor's memory, and sends no gradient into it.
    :param enable_critic_lstm: the critic has a memory of its own. With neither, it has a linear layer in that place.
    :param lstm_kwargs: for the constructor of `memory_class`, such as `dropout`.
    """

    is_recurrent = _row_wise = True
    memory_class: ClassVar[type[nn.Module]] = nn.LSTM
    _kept_arguments = (
        *ActorCriticPolicy._kept_arguments,
        *("lstm_hidden_size", "n_lstm_layers", "shared_lstm", "enable_critic_lstm", "lstm_kwargs"),
    )

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: NetArch | None = None,
        activation_fn: type[nn.Module] = nn.Tanh,
        ortho_init: bool = True,
        use_sde: bool = False,
        log_std_init: float = 0.0,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        features_extractor_class: type[BaseFeaturesExtractor] = FlattenExtractor,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: type[torch.optim.Optimizer] = torch.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        lstm_hidden_size: int = 256,
        n_lstm_layers: int = 1,
        shared_lstm: bool = False,
        enable_critic_lstm: bool = True,
        lstm_kwargs: dict[str, Any] | None = None,
        *,
        layer_norm: bool = False,
        dist_fn: DistFn | None = None,
        scale_actions: bool = False,
    ) -> None:
        if shared_lstm and enable_critic_lstm:
            raise AssertionError("The critic cannot share a memory and have its own: pass enable_critic_lstm=False.")
        if shared_lstm and not share_features_extractor:
            raise AssertionError("A shared memory reads one set of features: it needs share_features_extractor=True.")
        if (lstm_kwargs or {}).get("bidirectional"):
            raise ValueError("A policy's memory cannot be bidirectional: when acting, the later steps are not known.")
        self.lstm_output_dim = (lstm_kwargs or {}).get("proj_size") or lstm_hidden_size
        super().__init__(
            observation_space,
            action_space,
            lr_schedule,
            net_arch,
            activation_fn,
            ortho_init,
            use_sde,
            log_std_init,
            full_std,
            use_expln,
            squash_output,
            features_extractor_class,
            features_extractor_kwargs,
            share_features_extractor,
            normalize_images,
            optimizer_class,
            optimizer_kwargs,
            layer_norm=layer_norm,
            dist_fn=dist_fn,
            scale_actions=scale_actions,
        )
        self.lstm_hidden_size, self.n_lstm_layers = lstm_hidden_size, n_lstm_layers
        self.shared_lstm, self.enable_critic_lstm = shared_lstm, enable_critic_lstm
        self.lstm_kwargs = dict(lstm_kwargs or {})
        self.lstm_hidden_state_shape = (n_lstm_layers, 1, lstm_hidden_size)

        # Made after the heads and in this order, so that a seed gives the weights that it gives in sb3-contrib.
        self.lstm_actor: Any = self._make_memory()
        forgets = not (shared_lstm or enable_critic_lstm)
        self.critic: Any = nn.Linear(self.features_dim, self.lstm_output_dim) if forgets else None
        self.lstm_critic: Any = self._make_memory() if enable_critic_lstm else None
        self.optimizer = self._make_optimizer(self.parameters(), lr_schedule)

    def _make_memory(self) -> nn.Module:
        return self.memory_class(self.features_dim, self.lstm_hidden_size, self.n_lstm_layers, **self.lstm_kwargs)

    def _build_mlp_extractor(self) -> None:
        self.mlp_extractor = MlpExtractor(
            self.lstm_output_dim, self.net_arch, self.activation_fn, self.device, layer_norm=self.layer_norm
        )

    def initial_state(self, rows: int) -> State:
        # sb3-contrib's states always have two parts, so a subclass that swaps in a GRU and runs it carries a dummy.
        runs_it_itself = self._process_sequence is not RecurrentActorCriticPolicy._process_sequence
        kind = self.memory_class if runs_it_itself else type(self.lstm_actor)
        return blank_state(self, rows, parts=1 if issubclass(kind, nn.GRU | nn.RNN) else 2)

    @staticmethod
    def _process_sequence(
        features: Tensor, lstm_states: State, episode_starts: Tensor, lstm: Any
    ) -> tuple[Tensor, State]:
        return run_sequences(features, lstm_states, episode_starts, lstm)

    def _remember(self, obs: Any, states: RNNStates, starts: Tensor) -> tuple[tuple[Tensor, Tensor], RNNStates]:
        """The last hidden layers of actor and critic, and the next states."""
        features = self.extract_features(obs)
        for_actor, for_critic = (features, features) if self.share_features_extractor else features
        actor, actor_state = self._process_sequence(for_actor, states.pi, starts, self.lstm_actor)
        if self.lstm_critic is not None:
            critic, critic_state = self._process_sequence(for_critic, states.vf, starts, self.lstm_critic)
        else:
            critic = actor.detach() if self.shared_lstm else self.critic(for_critic)
            critic_state = tuple([part.detach() for part in actor_state])
        towers = self.mlp_extractor
        return (towers.forward_actor(actor), towers.forward_critic(critic)), RNNStates(actor_state, critic_state)

    def forward(  # type: ignore[override]
        self,
        obs: Any,
        lstm_states: RNNStates,
        episode_starts: Tensor,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Tensor, Tensor, Tensor, RNNStates]:
        """Actions, values, log-likelihoods and the next states. A memory is cleared where `episode_starts` is 1."""
        latents, following = self._remember(obs, lstm_states, episode_starts)
        return *self._act_on(latents, deterministic, action_masks), following

    def evaluate_actions(  # type: ignore[override]
        self, obs: Any, actions: Tensor, lstm_states: RNNStates, episode_starts: Tensor, *, action_masks: Any = None
    ) -> Judgement:
        return self._judge(self._remember(obs, lstm_states, episode_starts)[0], actions, action_masks)

    def get_distribution(  # type: ignore[override]
        self, obs: Any, lstm_states: State, episode_starts: Tensor, *, action_masks: Any = None
    ) -> tuple[Distribution, State]:
        """From the actor's state: the action distribution, and the next state."""
        features = BasePolicy.extract_features(self, obs, self.pi_features_extractor)
        remembered, following = self._process_sequence(features, lstm_states, episode_starts, self.lstm_actor)
        return self._lasting_distribution(self.mlp_extractor.forward_actor(remembered), action_masks), following

    def predict_values(self, obs: Any, lstm_states: State, episode_starts: Tensor) -> Tensor:  # type: ignore[override]
        """From the critic's state, `[batch, 1]`."""
        features = BasePolicy.extract_features(self, obs, self.vf_features_extractor)
        if self.lstm_critic is not None:
            remembered = self._process_sequence(features, lstm_states, episode_starts, self.lstm_critic)[0]
        elif self.shared_lstm:
            remembered = self._process_sequence(features, lstm_states, episode_starts, self.lstm_actor)[0].detach()
        else:
            remembered = self.critic(features)
        return self.value_net(self.mlp_extractor.forward_critic(remembered))

    def _predict(  # type: ignore[override]
        self,
        observation: Any,
        lstm_states: State,
        episode_starts: Tensor,
        deterministic: bool = False,
        *,
        action_masks: Any = None,
    ) -> tuple[Tensor, State]:
        distribution, state = self.get_distribution(observation, lstm_states, episode_starts, **masking(action_masks))
        return distribution.get_actions(deterministic=deterministic), state

    def choose(
        self,
        obs: Any,
        deterministic: bool = False,
        masks: Tensor | None = None,
        state: State = (),
        episode_starts: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        starts = torch.zeros_like(state[0][0, :, 0]) if episode_starts is None else episode_starts
        return self._predict(obs, state, starts, deterministic=deterministic, **masking(masks))

    def _predict_step(self, observation: Any, deterministic: bool, masks: Tensor | None, *memory: Any) -> Any:
        return self.choose(observation, deterministic, masks, memory[1:], memory[0])

    def action_distribution(self, obs: Any, masks: Tensor | None = None, *memory: Any) -> Distribution:
        return self.get_distribution(obs, memory[1:], memory[0], **masking(masks))[0]

    def _recall(self, state: Any, episode_start: Any, rows: int) -> tuple[np.ndarray, ...]:
        parts = blank = [part.numpy(force=True) for part in self.initial_state(rows)]
        if state is not None:
            parts = [torch.as_tensor(part).numpy(force=True).astype(blank[0].dtype, copy=False) for part in state]
            if (shapes := [part.shape for part in parts]) != (expected := [part.shape for part in blank]):
                raise ValueError(
                    f"For {rows} observations the state has parts of shapes {expected}, not {shapes}. "
                    "Pass what the last call returned, or None to begin."
                )
        starts = np.zeros(rows, np.float32)
        if episode_start is not None:
            if np.size(episode_start) not in (1, rows):
                raise ValueError(f"episode_start has {np.size(episode_start)} entries, for {rows} observations.")
            starts[:] = np.ravel(episode_start)
        return starts, *parts


@default_extractor(NatureCNN)
class RecurrentActorCriticCnnPolicy(RecurrentActorCriticPolicy):
    """`RecurrentActorCriticPolicy` for images."""


@default_extractor(CombinedExtractor)
class RecurrentMultiInputActorCriticPolicy(RecurrentActorCriticPolicy):
    """`RecurrentActorCriticPolicy` for Dict and Tuple observations."""

    _row_wise = True


class MlpLnLstmPolicy(RecurrentActorCriticPolicy):
    memory_class = LayerNormLSTM
    _row_wise = True


class CnnLnLstmPolicy(RecurrentActorCriticCnnPolicy):
    memory_class = LayerNormLSTM


class MultiInputLnLstmPolicy(RecurrentMultiInputActorCriticPolicy):
    memory_class = LayerNormLSTM
    _row_wise = True


class MlpGruPolicy(RecurrentActorCriticPolicy):
    memory_class = nn.GRU
    _row_wise = True


class CnnGruPolicy(RecurrentActorCriticCnnPolicy):
    memory_class = nn.GRU


class MultiInputGruPolicy(RecurrentMultiInputActorCriticPolicy):
    memory_class = nn.GRU
    _row_wise = True


RECURRENT_POLICIES: dict[str, type[BasePolicy]] = {
    "MlpLstmPolicy": RecurrentActorCriticPolicy,
    "CnnLstmPolicy": RecurrentActorCriticCnnPolicy,
    "MultiInputLstmPolicy": RecurrentMultiInputActorCriticPolicy,
    **{cls.__name__: cls for cls in (MlpLnLstmPolicy, CnnLnLstmPolicy, MultiInputLnLstmPolicy)},
    **{cls.__name__: cls for cls in (MlpGruPolicy, CnnGruPolicy, MultiInputGruPolicy)},
}
