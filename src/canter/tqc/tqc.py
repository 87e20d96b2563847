"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.data.samples import Transitions
from canter.nets.policies import BasePolicy
from canter.ops.losses import quantile_huber
from canter.ops.schedules import Schedule
from canter.ops.targets import td_target
from canter.sac.base import BaseSAC, Choice
from canter.tqc.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TQCPolicy
from canter.training.action_noise import ActionNoise
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.resume import Folder

Self = TypeVar("Self", bound="TQC")


class TQC(BaseSAC):
    """SAC whose critics learn quantiles of the return, and whose target leaves out the highest of them.

    The arguments not listed here are those of `BaseSAC`, `OffPolicyAlgorithm` and `BaseAlgorithm`.

    :param top_quantiles_to_drop_per_net: this many times `n_critics` are dropped from all critics' quantiles together.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[TQCPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        tau: float | Schedule = 0.005,
        gamma: float | Schedule = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float | Schedule = "auto",
        target_update_interval: int = 1,
        target_entropy: str | float = "auto",
        top_quantiles_to_drop_per_net: int = 2,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        use_sde_at_warmup: bool = False,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        prioritized_replay: bool = False,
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
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            ent_coef=ent_coef,
            target_update_interval=target_update_interval,
            target_entropy=target_entropy,
            use_sde=use_sde,
            sde_sample_freq=sde_sample_freq,
            use_sde_at_warmup=use_sde_at_warmup,
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            prioritized_replay=prioritized_replay,
            reward_signals=reward_signals,
            reward_signal_steps_per_update=reward_signal_steps_per_update,
            backend=backend,
            supported_action_spaces=(spaces.Box,),
        )
        self.top_quantiles_to_drop_per_net = top_quantiles_to_drop_per_net
        if _init_setup_model:
            self._setup_model()

    def estimate(self, batch: Transitions) -> Tensor:
        """[batch, critic, quantile]."""
        return self.critic(batch.observations, batch.actions)

    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """[batch, quantiles kept] (the paper's eq. 11 and 12)."""
        following = self.choose(batch.next_observations)
        quantiles = self.critic_target(batch.next_observations, following.actions)
        _, critics, each = quantiles.shape
        if not 0 <= self.top_quantiles_to_drop_per_net < each:
            raise ValueError(f"top_quantiles_to_drop_per_net must be from 0 to n_quantiles - 1, which is {each - 1}.")
        kept = quantiles.flatten(1).sort(dim=1).values[:, : critics * (each - self.top_quantiles_to_drop_per_net)]
        return td_target(batch, kept - hyper.ent_coef * following.log_prob)

    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        return quantile_huber(estimate, target.unsqueeze(1)).mean((1, 2))

    def priorities(self, estimate: Tensor, target: Tensor, losses: Tensor) -> Tensor:
        return losses

    def actor_loss(self, batch: Transitions, choice: Choice, hyper: Hyper) -> Tensor:
        values = self.critic(batch.observations, choice.actions).mean((1, 2)).unsqueeze(1)
        return hyper.ent_coef * choice.log_prob - values

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "TQC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
