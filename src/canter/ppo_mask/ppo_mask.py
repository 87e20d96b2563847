"""PPO with invalid-action masking (Huang and Ontanon 2020), under sb3-contrib's name and signatures."""

from typing import Any, ClassVar, TypeVar

import torch

from canter import replay
from canter.data.rollout import MaskableDictRolloutBuffer, MaskableRolloutBuffer, RolloutBuffer
from canter.legacy import guided
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.mlagents import MLAgentsPolicy
from canter.nets.policies import BasePolicy
from canter.ops.schedules import Schedule
from canter.ppo import PPO
from canter.ppo.options import noting_arguments
from canter.ppo_mask.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.training.callbacks import BaseCallback, MaybeCallback
from canter.training.resume import Folder

Self = TypeVar("Self", bound="MaskablePPO")


class MaskablePPO(PPO):
    """`PPO(use_masking=True)`, whose `learn` can turn the masks off. It takes the recurrent policies too."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        **PPO.policy_aliases,
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }
    _default_buffers = (MaskableRolloutBuffer, MaskableDictRolloutBuffer)

    @noting_arguments(options_from=PPO.__init__)
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 2048,
        batch_size: int = 64,
        n_epochs: int = 10,
        gamma: float | Schedule = 0.99,
        gae_lambda: float | Schedule = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float | Schedule = 0.5,
        max_grad_norm: float | Schedule | None = 0.5,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        target_kl: float | Schedule | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        backend: replay.Backend | None = None,
        reward_signals: Any = None,
        **options: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__", "options")}
        super().__init__(**arguments, **options, use_masking=True)

    def _make_policy(self) -> BasePolicy:
        policy = super()._make_policy()
        if isinstance(policy, BasePolicy) and not (
            isinstance(policy, MlpPolicy | MLAgentsPolicy) or policy.is_recurrent
        ):
            raise ValueError(
                "MaskablePPO's policy must subclass MaskableActorCriticPolicy or RecurrentActorCriticPolicy. "
                f"For {type(policy).__name__}, use PPO(..., use_masking=True)."
            )
        return policy

    def collect_rollouts(
        self, env: Any, callback: BaseCallback, rollout_buffer: Any, n_rollout_steps: int, use_masking: bool = True
    ) -> bool:
        self.use_masking = use_masking
        return super().collect_rollouts(env, callback, rollout_buffer, n_rollout_steps)

    def _collect(self, callback: BaseCallback) -> bool:
        return self.collect_rollouts(self.env, callback, self.rollout_buffer, self.n_steps, self.use_masking)

    @guided
    def predict(
        self,
        observation: Any,
        state: Any = None,
        episode_start: Any = None,
        deterministic: bool = False,
        action_masks: Any = None,
    ) -> tuple[Any, Any]:
        return super().predict(observation, state, episode_start, deterministic, action_masks=action_masks)

    def learn(  # type: ignore[override]
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "MaskablePPO",
        reset_num_timesteps: bool = True,
        use_masking: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        self.use_masking = use_masking
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
