"""Deep deterministic policy gradient (Lillicrap et al. 2016)."""

from typing import Any, TypeVar

import torch

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.ops.schedules import Schedule
from canter.td3 import TD3
from canter.td3.policies import TD3Policy
from canter.training.action_noise import ActionNoise
from canter.training.callbacks import MaybeCallback
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder

Self = TypeVar("Self", bound="DDPG")


class DDPG(TD3):
    """TD3 with one critic, no delay and no noise in the target. The arguments are those of `OffPolicyAlgorithm`."""

    def __init__(
        self,
        policy: str | type[TD3Policy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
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
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        stats_window_size: int = 100,
        prioritized_replay: bool = False,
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
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            stats_window_size=stats_window_size,
            prioritized_replay=prioritized_replay,
            param_noise=param_noise,
            reward_signals=reward_signals,
            reward_signal_steps_per_update=reward_signal_steps_per_update,
            backend=backend,
            policy_delay=1,
            target_policy_noise=0.1,
            target_noise_clip=0.0,
            _init_setup_model=False,
        )
        self.policy_kwargs.setdefault("n_critics", 1)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "DDPG",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
