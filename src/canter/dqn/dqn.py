"""Deep Q-learning (Mnih et al. 2015)."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.data.samples import Transitions
from canter.dqn.base import BaseDQN, of_actions
from canter.dqn.networks import exploring, is_categorical
from canter.dqn.policies import CnnPolicy, DQNPolicy, MlpPolicy, MultiInputPolicy
from canter.nets.critics import of_columns
from canter.nets.policies import BasePolicy
from canter.ops.losses import huber
from canter.ops.schedules import Schedule
from canter.ops.targets import categorical_projection, td_target
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder

Self = TypeVar("Self", bound="DQN")


class DQN(BaseDQN):
    """Learns each action's value from the best value of the next state.

    The arguments are those of `BaseDQN`, `OffPolicyAlgorithm` and `BaseAlgorithm`. Dueling, noisy and categorical
    networks are options of the policy.

    :ivar huber_loss: assign False for the squared error.
    """

    _assigned_options = (*BaseDQN._assigned_options, "huber_loss")
    huber_loss = True
    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 32,
        tau: float | Schedule = 1.0,
        gamma: float | Schedule = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        target_update_interval: int = 10_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.05,
        max_grad_norm: float | Schedule | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = False,
        prioritized_replay: bool = False,
        use_masking: bool = False,
        param_noise: bool | AdaptiveParamNoiseSpec | None = None,
        reward_signals: Any = None,
        reward_signal_steps_per_update: float | None = None,
        backend: replay.Backend | None = None,
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate=learning_rate,
            buffer_size=buffer_size,
            learning_starts=learning_starts,
            batch_size=batch_size,
            tau=tau,
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            target_update_interval=target_update_interval,
            exploration_fraction=exploration_fraction,
            exploration_initial_eps=exploration_initial_eps,
            exploration_final_eps=exploration_final_eps,
            max_grad_norm=max_grad_norm,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            double_q=double_q,
            prioritized_replay=prioritized_replay,
            use_masking=use_masking,
            param_noise=param_noise,
            reward_signals=reward_signals,
            reward_signal_steps_per_update=reward_signal_steps_per_update,
            backend=backend,
        )
        if _init_setup_model:
            self._setup_model()

    @property
    def q_net(self) -> Any:
        return self.policy.q_net

    @q_net.setter
    def q_net(self, value: Any) -> None:
        self.policy.q_net = value

    @property
    def q_net_target(self) -> Any:
        return self.policy.q_net_target

    @q_net_target.setter
    def q_net_target(self, value: Any) -> None:
        self.policy.q_net_target = value

    @property
    def _online_network(self) -> Any:
        return self.q_net

    @property
    def _target_network(self) -> Any:
        return self.q_net_target

    @property
    def _values_each_signal(self) -> bool:
        return self.policy_kwargs.get("n_atoms", 1) == 1

    def estimate(self, batch: Transitions) -> Tensor:
        """Q-values, [batch, 1], or for a categorical network the log-probability of each atom, [batch, atom]."""
        network, columns = self.q_net, self._taken(batch)
        if is_categorical(network):
            return of_actions(network.log_probs(batch.observations, network.noisy), columns)
        if batch.rewards.dim() == 3:  # with an axis for the reward signals
            return of_columns(network.by_signal(batch.observations, network.noisy), columns.unsqueeze(1))
        return exploring(network, batch.observations).gather(1, columns.unsqueeze(1))

    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """Values, [batch, 1], or for a categorical network the probability of each atom, [batch, atom]."""
        network = self.q_net_target
        if is_categorical(network):
            log_probs = network.log_probs(batch.next_observations, network.noisy)
            probs = of_actions(log_probs, self._next_actions(batch, network.mean_of(log_probs), hyper)).exp()
            support = network.support(probs)
            return categorical_projection(td_target(batch, support), probs, support)
        if batch.rewards.dim() == 3:  # each signal values the one action that is best for them all
            values = network.by_signal(batch.next_observations, network.noisy)
            return td_target(batch, of_columns(values, self._next_actions(batch, values.mean(0), hyper).unsqueeze(1)))
        values = exploring(network, batch.next_observations)
        return td_target(batch, values.gather(1, self._next_actions(batch, values, hyper).unsqueeze(1)))

    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        if is_categorical(self.q_net):
            return -(target * estimate).sum(1)
        return huber(estimate - target) if self.huber_loss else (estimate - target).square()

    def priorities(self, estimate: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        if is_categorical(self.q_net):  # KL(target, estimate) (Hessel et al. 2018, "The Integrated Agent")
            return (target * (target.clamp_min(1e-30).log() - estimate)).sum(1).clamp_min(0)
        return (estimate - target).abs()

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        super().train(gradient_steps, batch_size)

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
