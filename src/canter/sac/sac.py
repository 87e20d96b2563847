"""Soft actor-critic (Haarnoja et al. 2018), for discrete (Christodoulou 2019) and mixed actions too."""

from typing import Any, ClassVar, TypeVar

import numpy as np
import torch
from gymnasium import spaces

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.data.replay.runs import latest_observations
from canter.data.samples import Transitions
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.sac.base import BaseSAC
from canter.sac.mlagents import MLAgentsSACPolicy
from canter.sac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, SACPolicy
from canter.training.action_noise import ActionNoise
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.resume import Folder
from canter.training.updates import Descent, Outcome

Self = TypeVar("Self", bound="SAC")


class SAC(BaseSAC):
    """Maximises the return plus the policy's entropy, judged by the most cautious of its critics.

    The arguments are those of `BaseSAC`, `OffPolicyAlgorithm` and `BaseAlgorithm`.

    :ivar reward_strength: assign a number or a schedule to multiply rewards by, as they are learned from.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    coefficients = ("reward_strength",)
    _assigned_options = (*BaseSAC._assigned_options, "reward_strength", "branch_entropy_share")
    _takes_mixed_actions = True
    reward_strength: float | Schedule | None = None
    _last_memory: Any = None
    """Of a policy with memory, [env, stored_memory_size]: what `_last_obs` is to be read with."""
    _next_memory: Any = None

    def __init__(
        self,
        policy: str | type[SACPolicy | MLAgentsSACPolicy],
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
        use_masking: bool = False,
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
            use_masking=use_masking,
            reward_signals=reward_signals,
            reward_signal_steps_per_update=reward_signal_steps_per_update,
            backend=backend,
            supported_action_spaces=(spaces.Box, spaces.Discrete, spaces.MultiDiscrete),
        )
        if _init_setup_model:
            self._setup_model()

    @property
    def _values_each_signal(self) -> bool:
        return True

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        if hyper.reward_strength is not None:
            batch = batch._replace(rewards=hyper.reward_strength * batch.rewards)
        return super()._update(batch, hyper, descend)

    # Collecting with ML-Agents' networks, which may have a memory and statistics of what they see

    def _stored_memory_size(self) -> int:
        measure = getattr(self.policy_class, "stored_memory_size", None)
        return 0 if measure is None else measure(self.policy_kwargs)

    def _start_episodes(self) -> None:
        super()._start_episodes()
        if size := self._stored_memory_size():
            self._last_memory, self._next_memory = np.zeros((self.n_envs, size), np.float32), None

    def _policy_actions(self) -> np.ndarray:
        if self._last_memory is None:
            return super()._policy_actions()
        explore = self._runtime.step("act", self.policy.explore, noise=self._runtime.noise)
        actions, self._next_memory = explore(
            self._last_obs, False, self._masks(), self._last_memory, device=self.device
        )
        return self._in_space(actions)

    def _store_transition(
        self,
        replay_buffer: Any,
        buffer_action: np.ndarray,
        new_obs: Any,
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
        **more: Any,
    ) -> None:
        if self._last_memory is not None:
            if self._next_memory is None:  # the action was a random one, but the networks still have to see the step
                SAC._policy_actions(self)
            more["memories"] = self._last_memory
            self._last_memory, self._next_memory = np.where(np.asarray(dones)[:, None], 0, self._next_memory), None
        if isinstance(self.policy, MLAgentsSACPolicy) and self.policy.normalize:
            self.policy.update_normalization(self._last_obs)
        super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos, **more)

    def _count_collected(self, steps: int) -> None:
        super()._count_collected(steps)
        if isinstance(self.policy, MLAgentsSACPolicy) and self.policy.normalize:
            buffer = self.replay_buffer
            seen = latest_observations(buffer, steps // buffer.n_envs)
            self.policy.update_normalization(buffer._normalize_obs(seen, self._vec_normalize_env))

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "SAC",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
