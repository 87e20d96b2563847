"""CrossQ (Bhatt et al. 2024): SAC with batch renormalisation in place of a target network."""

from typing import Any, ClassVar, TypeVar

import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.crossq.policies import CrossQPolicy, MlpPolicy, using_batch_statistics
from canter.data.replay import ReplayBuffer
from canter.data.samples import Transitions
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.ops.targets import td_target
from canter.replay.tree import leaves_of, with_leaves
from canter.sac.base import BaseSAC
from canter.training.action_noise import ActionNoise
from canter.training.actor_critic import DelayedActorCritic, lowest
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper
from canter.training.resume import Folder
from canter.training.updates import Descent, Outcome

Self = TypeVar("Self", bound="CrossQ")


class CrossQ(DelayedActorCritic, BaseSAC):
    """Its critics value a batch and the batch that follows it in one pass, normalised by their joint statistics.

    The arguments not listed here are those of `BaseSAC`, `OffPolicyAlgorithm` and `BaseAlgorithm`.

    :param policy_delay: gradient steps of the critics for each one of the actor and the entropy coefficient.
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {"MlpPolicy": MlpPolicy}

    def __init__(
        self,
        policy: str | type[CrossQPolicy],
        env: Any,
        learning_rate: float | Schedule = 1e-3,
        buffer_size: int = 1_000_000,
        learning_starts: int = 100,
        batch_size: int = 256,
        gamma: float | Schedule = 0.99,
        train_freq: int | tuple[int, str] = 1,
        gradient_steps: int = 1,
        action_noise: ActionNoise | None = None,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 1,
        ent_coef: str | float | Schedule = "auto",
        target_entropy: str | float = "auto",
        policy_delay: int = 3,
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
            gamma=gamma,
            train_freq=train_freq,
            gradient_steps=gradient_steps,
            action_noise=action_noise,
            replay_buffer_class=replay_buffer_class,
            replay_buffer_kwargs=replay_buffer_kwargs,
            optimize_memory_usage=optimize_memory_usage,
            n_steps=n_steps,
            ent_coef=ent_coef,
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
            target_update_interval=1,
            supported_action_spaces=(spaces.Box,),
        )
        self.policy_delay = policy_delay
        if _init_setup_model:
            self._setup_model()

    def compute_target(self, batch: Transitions, hyper: Hyper, next_values: Tensor | None = None) -> Tensor:
        """[batch, 1], from the next states' values with their entropy, which the joint pass has given."""
        assert next_values is not None
        return td_target(batch, next_values)

    def _update(self, batch: Transitions, hyper: Hyper, descend: Descent) -> Outcome:
        statistics = self._prepare(hyper)
        if not isinstance(self.policy, CrossQPolicy):  # sb3-contrib's starts an update on the batch's statistics
            self.actor.set_bn_training_mode(False)
        with torch.no_grad():
            following = self.choose(batch.next_observations)
        pairs = zip(leaves_of(batch.observations), leaves_of(batch.next_observations))
        both = with_leaves(batch.observations, [torch.cat(pair) for pair in pairs])
        with using_batch_statistics(self.critic):
            joint = self.critic(both, torch.cat([batch.actions, following.actions]))
        count = len(batch.actions)
        with torch.no_grad():
            next_values = lowest([values[count:] for values in joint]) - hyper.ent_coef * following.log_prob
            target = self.compute_target(batch, hyper, next_values)
        estimate = torch.cat([values[:count] for values in joint], dim=1)
        statistics["critic_loss"], errors = self._fit_critic(batch, estimate, target, hyper, descend)
        if hyper.updates_actor:
            with using_batch_statistics(self.actor):
                choice = self.choose(batch.observations)
            statistics |= self._fit_ent_coef(batch, choice, hyper, descend)
            statistics["actor_loss"] = self._fit_actor(batch, self.actor_loss(batch, choice, hyper), descend)
        return Outcome(statistics, errors)

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 4,
        tb_log_name: str = "CrossQ",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
