"""Rainbow (Hessel et al. 2018): DQN with all its options on."""

from typing import Any, TypeVar

import torch

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.dqn import DQN
from canter.dqn.policies import DQNPolicy
from canter.ops.schedules import Schedule
from canter.training.callbacks import MaybeCallback
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder

Self = TypeVar("Self", bound="Rainbow")


NETWORK = {"dueling": True, "noisy": True, "n_atoms": 51, "v_min": -10.0, "v_max": 10.0}


class Rainbow(DQN):
    """Double, dueling, noisy and categorical DQN on prioritised 3-step returns, with the paper's settings for Atari.

    Any argument, or key of `policy_kwargs`, overrides its part of the preset. Returns have to lie between
    `policy_kwargs["v_min"]` and `["v_max"]`, which are -10 and 10.
    """

    def __init__(
        self,
        policy: str | type[DQNPolicy],
        env: Any,
        learning_rate: float | Schedule = 6.25e-5,
        buffer_size: int = 1_000_000,
        learning_starts: int = 20_000,
        batch_size: int = 32,
        tau: float | Schedule = 1.0,
        gamma: float | Schedule = 0.99,
        train_freq: int | tuple[int, str] = 4,
        gradient_steps: int = 1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 3,
        target_update_interval: int = 8_000,
        exploration_fraction: float = 0.1,
        exploration_initial_eps: float = 0.0,
        exploration_final_eps: float = 0.0,
        max_grad_norm: float | Schedule | None = 10,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        double_q: bool = True,
        prioritized_replay: bool = True,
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
            _init_setup_model=False,
        )
        self.policy_kwargs = NETWORK | self.policy_kwargs
        if "optimizer_class" not in self.policy_kwargs:
            self.policy_kwargs.setdefault("optimizer_kwargs", {"eps": 1.5e-4})
        if prioritized_replay and replay_buffer_class is None:
            self.replay_buffer_kwargs.setdefault("alpha", 0.5)
        if _init_setup_model:
            self._setup_model()

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "Rainbow",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
