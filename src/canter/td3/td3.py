"""Twin delayed DDPG (Fujimoto et al. 2018)."""

from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.data.replay import ReplayBuffer
from canter.data.samples import Transitions
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.ops.targets import follow, get_parameters_by_name, td_target
from canter.td3.policies import CnnPolicy, MlpPolicy, MultiInputPolicy, TD3Policy
from canter.training.action_noise import ActionNoise
from canter.training.actor_critic import DelayedActorCritic, lowest
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.parameter_noise import AdaptiveParamNoiseSpec
from canter.training.resume import Folder
from canter.training.updates import Descent, Outcome

Self = TypeVar("Self", bound="TD3")


class TD3(DelayedActorCritic):
    """A deterministic actor that climbs its first critic. The critics learn from the most cautious of their copies.

    The arguments not listed here are those of `OffPolicyAlgorithm` and `BaseAlgorithm`. It explores only as far as
    `action_noise` or `param_noise` makes it.

    :param policy_delay: gradient steps of the critics for each one of the actor and the target networks.
    :param target_policy_noise: the deviation of the noise on the target's action, which smooths the values.
    :param target_noise_clip: the largest size of that noise.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    coefficients = ("target_policy_noise", "target_noise_clip")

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
        policy_delay: int = 2,
        target_policy_noise: float | Schedule = 0.2,
        target_noise_clip: float | Schedule = 0.5,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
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
            stats_window_size=stats_window_size,
            tensorboard_log=tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            prioritized_replay=prioritized_replay,
            param_noise=param_noise,
            reward_signals=reward_signals,
            reward_signal_steps_per_update=reward_signal_steps_per_update,
            backend=backend,
            sde_support=False,
            support_multi_env=True,
            supported_action_spaces=(spaces.Box,),
        )
        self.policy_delay = policy_delay
        self.target_policy_noise = target_policy_noise
        self.target_noise_clip = target_noise_clip
        if _init_setup_model:
            self._setup_model()

    @property
    def actor_target(self) -> Any:
        return self.policy.actor_target

    @actor_target.setter
    def actor_target(self, value: Any) -> None:
        self.policy.actor_target = value

    @property
    def _values_each_signal(self) -> bool:
        return True

    def _setup_model(self) -> None:
        super()._setup_model()
        self.actor_batch_norm_stats = get_parameters_by_name(self.actor, ["running_"])
        self.actor_batch_norm_stats_target = get_parameters_by_name(self.actor_target, ["running_"])
        self.critic_batch_norm_stats = get_parameters_by_name(self.critic, ["running_"])
        self.critic_batch_norm_stats_target = get_parameters_by_name(self.critic_target, ["running_"])

    def compute_target(self, batch: Transitions, hyper: Hyper) -> Tensor:
        """[batch, 1] (the paper's algorithm 1)."""
        actions, limit = self.actor_target(batch.next_observations), hyper.target_noise_clip
        noise = (hyper.target_policy_noise * replay.draw("normal", actions.shape, like=actions)).clamp(-limit, limit)
        return td_target(batch, lowest(self.critic_target(batch.next_observations, (actions + noise).clamp(-1, 1))))

    def critic_loss(self, batch: Transitions, estimate: Tensor, target: Tensor, hyper: Hyper) -> Tensor:
        return (estimate - target).square().sum(-1)

    def actor_loss(self, batch: Transitions, actions: Tensor, hyper: Hyper) -> Tensor:
        """The loss of each sample, [batch, 1], given what the actor would do there now."""
        return -self.critic.q1_forward(batch.observations, actions)

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        with torch.no_grad():
            target = self.compute_target(batch, hyper)
        critic_loss, errors = self._fit_critic(batch, self.estimate(batch), target, hyper, descend)
        statistics = {"critic_loss": critic_loss}
        if hyper.updates_actor:
            losses = self.actor_loss(batch, self.actor(batch.observations), hyper)
            statistics["actor_loss"] = self._fit_actor(batch, losses, descend)
            follow(self.critic, self.critic_target, hyper.tau)
            follow(self.actor, self.actor_target, hyper.tau)
        return Outcome(statistics, errors)

    def train(self, gradient_steps: int, batch_size: int = 100) -> None:
        super().train(gradient_steps, batch_size)

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "TD3",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
