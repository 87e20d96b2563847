"""Quantile regression DQN (Dabney et al. 2018)."""

from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.data.samples import Transitions
from canter.dqn.base import BaseDQN, of_actions
from canter.dqn.networks import expected, exploring
from canter.nets.policies import BasePolicy
from canter.ops.losses import quantile_huber
from canter.ops.schedules import Schedule
from canter.ops.targets import td_target
from canter.qrdqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, QRDQNPolicy
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder

Self = TypeVar("Self", bound="QRDQN")


class QRDQN(BaseDQN):
    """Learns the quantiles of each action's return, and acts on their mean.

    The arguments are those of `BaseDQN`, `OffPolicyAlgorithm` and `BaseAlgorithm`. The default optimizer is Adam with
    `eps=0.01 / batch_size`.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[QRDQNPolicy],
        env: Any,
        learning_rate: float | Schedule = 5e-5,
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
        exploration_fraction: float = 0.005,
        exploration_initial_eps: float = 1.0,
        exploration_final_eps: float = 0.01,
        max_grad_norm: float | Schedule | None = None,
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
        if "optimizer_class" not in self.policy_kwargs:
            options = {"eps": 0.01 / self.batch_size} | (self.policy_kwargs.get("optimizer_kwargs") or {})
            self.policy_kwargs |= {"optimizer_class": torch.optim.Adam, "optimizer_kwargs": options}
        if _init_setup_model:
            self._setup_model()

    @property
    def quantile_net(self) -> Any:
        return self.policy.quantile_net

    @quantile_net.setter
    def quantile_net(self, value: Any) -> None:
        self.policy.quantile_net = value

    @property
    def quantile_net_target(self) -> Any:
        return self.policy.quantile_net_target

    @quantile_net_target.setter
    def quantile_net_target(self, value: Any) -> None:
        self.policy.quantile_net_target = value

    @property
    def _online_network(self) -> Any:
        return self.quantile_net

    @property
    def _target_network(self) -> Any:
        return self.quantile_net_target

    def _create_aliases(self) -> None:
        self.n_quantiles = self.policy.n_quantiles

    def estimate(self, batch: Transitions) -> Tensor:
        """[batch, quantile]."""
        return of_actions(exploring(self.quantile_net, batch.observations), self._taken(batch))

    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """[batch, quantile]."""
        quantiles = exploring(self.quantile_net_target, batch.next_observations)
        columns = self._next_actions(batch, expected(self.quantile_net_target, quantiles), hyper)
        return td_target(batch, of_actions(quantiles, columns))

    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        return quantile_huber(estimate, target).sum(1)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        super().train(gradient_steps, batch_size)

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "QRDQN",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
