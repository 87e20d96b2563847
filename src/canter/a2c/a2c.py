"""Advantage actor-critic: the synchronous form of A3C (Mnih et al. 2016)."""

from typing import Any, TypeVar

import torch

from canter import replay
from canter.data.rollout import RolloutBuffer
from canter.data.samples import RolloutBufferSamples
from canter.nets.actor_critic import ActorCriticPolicy
from canter.ops.losses import policy_gradient, value_error
from canter.ops.returns import standardize
from canter.ops.schedules import Schedule
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper, check_count
from canter.training.minibatches import Loss
from canter.training.on_policy import ACTION_SPACES, Evaluation, OnPolicyAlgorithm
from canter.training.resume import Folder

Self = TypeVar("Self", bound="A2C")


class A2C(OnPolicyAlgorithm):
    """Takes one gradient step on the whole of each short rollout.

    The arguments not listed here are those of `OnPolicyAlgorithm` and `BaseAlgorithm`.

    :param rms_prop_eps: RMSprop's epsilon.
    :param use_rms_prop: RMSprop, as in the paper, or else Adam. An `optimizer_class` in `policy_kwargs` overrides it.
    :param normalize_advantage: standardise each rollout's advantages.
    :ivar batch_size: assign it to take a step on each minibatch of this size instead.
    :ivar n_epochs: assign it to pass over each rollout several times.
    """

    coefficients = ("normalize_advantage",)
    _statistics = ("policy_loss", "value_loss")
    _assigned_options = ("batch_size", "n_epochs")
    batch_size: int | None = None
    n_epochs = 1

    def __init__(
        self,
        policy: str | type[ActorCriticPolicy],
        env: Any,
        learning_rate: float | Schedule = 7e-4,
        n_steps: int = 5,
        gamma: float | Schedule = 0.99,
        gae_lambda: float | Schedule = 1.0,
        ent_coef: float | Schedule = 0.0,
        vf_coef: float | Schedule = 0.5,
        max_grad_norm: float | Schedule = 0.5,
        rms_prop_eps: float = 1e-5,
        use_rms_prop: bool = True,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
        rollout_buffer_class: type[RolloutBuffer] | None = None,
        rollout_buffer_kwargs: dict[str, Any] | None = None,
        normalize_advantage: bool = False,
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
    ) -> None:
        super().__init__(
            policy,
            env,
            learning_rate,
            n_steps,
            gamma,
            gae_lambda,
            ent_coef,
            vf_coef,
            max_grad_norm,
            use_sde,
            sde_sample_freq,
            rollout_buffer_class,
            rollout_buffer_kwargs,
            stats_window_size,
            tensorboard_log,
            policy_kwargs=policy_kwargs,
            verbose=verbose,
            seed=seed,
            device=device,
            _init_setup_model=False,
            supported_action_spaces=ACTION_SPACES,
            use_masking=use_masking,
            backend=backend,
            reward_signals=reward_signals,
        )
        self.normalize_advantage = normalize_advantage
        if use_rms_prop and "optimizer_class" not in self.policy_kwargs:
            options = {"alpha": 0.99, "eps": rms_prop_eps, "weight_decay": 0}
            options |= self.policy_kwargs.get("optimizer_kwargs") or {}
            self.policy_kwargs |= {"optimizer_class": torch.optim.RMSprop, "optimizer_kwargs": options}
        if _init_setup_model:
            self._setup_model()

    def __setattr__(self, name: str, value: Any) -> None:
        is_count = name == "n_epochs" or (name == "batch_size" and value is not None)
        super().__setattr__(name, check_count(name, value) if is_count else value)

    def _hyperparameters(self) -> dict[str, Any]:
        hyper = super()._hyperparameters()
        hyper["ranks"] = self._ranks
        return hyper

    def _policy_and_value_losses(self, batch: RolloutBufferSamples, evaluation: Evaluation, hyper: Hyper) -> Loss:
        advantages = standardize(batch.advantages, 1, hyper.ranks) if hyper.normalize_advantage else batch.advantages
        policy_loss = policy_gradient(evaluation.log_prob, advantages).mean()
        value_loss = value_error(evaluation.values, batch.returns).mean()
        return Loss(policy_loss + hyper.vf_coef * value_loss, torch.stack([policy_loss, value_loss]).detach())

    def train(self) -> None:
        result = self._fit(self._hyperparameters(), self.n_epochs, self.batch_size)
        if not (self._runtime.skips_next_log and replay.is_sealed()):  # the next update would overwrite it unread
            self._log_fit(result)

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 100,
        tb_log_name: str = "A2C",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
