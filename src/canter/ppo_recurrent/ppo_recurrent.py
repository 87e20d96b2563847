"""PPO with a memory, under sb3-contrib's name and defaults."""

from typing import Any, ClassVar, TypeVar

import torch

from canter import replay
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.policies import BasePolicy
from canter.nets.recurrent import RECURRENT_POLICIES
from canter.ops.schedules import Schedule
from canter.ppo import PPO
from canter.ppo.options import noting_arguments
from canter.training.callbacks import MaybeCallback
from canter.training.resume import Folder

Self = TypeVar("Self", bound="RecurrentPPO")


class RecurrentPPO(PPO):
    """`PPO` for the recurrent policies alone, with shorter rollouts and larger minibatches."""

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = RECURRENT_POLICIES

    @noting_arguments(options_from=PPO.__init__)
    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 3e-4,
        n_steps: int = 128,
        batch_size: int = 128,
        n_epochs: int = 10,
        gamma: float | Schedule = 0.99,
        gae_lambda: float | Schedule = 0.95,
        clip_range: float | Schedule = 0.2,
        clip_range_vf: float | Schedule | None = None,
        normalize_advantage: bool = True,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float | Schedule = 0.5,
        max_grad_norm: float | Schedule | None = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        target_kl: float | Schedule | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: torch.device | str = "auto",
        _init_setup_model: bool = True,
        *,
        use_masking: bool = False,
        backend: replay.Backend | None = None,
        reward_signals: Any = None,
        **options: Any,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__", "options")}
        super().__init__(**arguments, **options)

    def _make_policy(self) -> BasePolicy:
        policy = super()._make_policy()
        if not hasattr(policy, "lstm_actor"):
            raise ValueError(f"The policy must subclass RecurrentActorCriticPolicy, unlike {type(policy).__name__}.")
        return policy

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "RecurrentPPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
