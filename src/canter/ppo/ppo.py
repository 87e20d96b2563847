"""Proximal Policy Optimization (Schulman et al. 2017), with the clipped objective."""

from statistics import fmean
from typing import Any, TypeVar

import torch

from canter import replay
from canter.data.rollout import RolloutBuffer
from canter.data.samples import RolloutBufferSamples
from canter.nets.actor_critic import ActorCriticPolicy
from canter.ops.losses import clipped_surrogate, kl_estimate, value_error
from canter.ops.returns import standardize
from canter.ops.schedules import FloatSchedule, Schedule
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper, check_count
from canter.training.minibatches import Loss
from canter.training.on_policy import ACTION_SPACES, Evaluation, OnPolicyAlgorithm
from canter.training.resume import Folder

Self = TypeVar("Self", bound="PPO")

KL_TOLERANCE = 1.5
"""An update stops when the divergence is this many times `target_kl`."""


class PPO(OnPolicyAlgorithm):
    """Takes several epochs of small steps on each rollout, with no gain from moving an action's probability far.

    The arguments not listed here are those of `OnPolicyAlgorithm` and `BaseAlgorithm`.

    :param batch_size: steps in a minibatch. The last of an epoch may have fewer.
    :param n_epochs: passes over each rollout.
    :param clip_range: how far from 1 the ratio of new to old probability may go and still count.
    :param clip_range_vf: how far a value may move from its old one and still count, in units of return.
    :param normalize_advantage: standardise the advantages of each minibatch.
    :param target_kl: stop an update early, once the policy has moved well past this divergence.
    """

    coefficients = ("clip_range", "clip_range_vf", "target_kl", "normalize_advantage")
    _statistics = ("policy_gradient_loss", "value_loss", "clip_fraction", "approx_kl")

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
        max_grad_norm: float | Schedule = 0.5,
        use_sde: bool = False,
        sde_sample_freq: int = -1,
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
        use_masking: bool = False,
        backend: replay.Backend | None = None,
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
        )
        self.batch_size = check_count("batch_size", batch_size)
        self.n_epochs = check_count("n_epochs", n_epochs)
        self.clip_range: Any = clip_range
        self.clip_range_vf: Any = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        if normalize_advantage and batch_size == 1:
            raise AssertionError("`batch_size` must be greater than 1: one advantage alone cannot be normalised.")
        self._check_rollout_size(self.batch_size, normalize_advantage)
        if _init_setup_model:
            self._setup_model()

    def _setup_model(self) -> None:
        super()._setup_model()
        self.clip_range, self.clip_range_vf = self.clip_range, self.clip_range_vf  # now they become schedules

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("clip_range", "clip_range_vf") and value is not None and "policy" in vars(self):
            if name == "clip_range_vf" and not callable(value) and value <= 0:
                raise AssertionError("`clip_range_vf` must be positive; None turns value clipping off.")
            value = FloatSchedule(value)
        super().__setattr__(name, value)

    def _policy_and_value_losses(self, batch: RolloutBufferSamples, evaluation: Evaluation, hyper: Hyper) -> Loss:
        advantages = standardize(batch.advantages) if hyper.normalize_advantage else batch.advantages
        log_ratio = evaluation.log_prob - batch.old_log_prob
        ratio = log_ratio.exp()
        policy_loss = clipped_surrogate(ratio, advantages, hyper.clip_range).mean()
        value_loss = value_error(evaluation.values, batch.returns, batch.old_values, hyper.clip_range_vf).mean()
        with torch.no_grad():
            clip_fraction = ((ratio - 1).abs() > hyper.clip_range).to(ratio.dtype).mean()
            divergence = kl_estimate(ratio, log_ratio).mean()
            statistics = torch.stack([policy_loss, value_loss, clip_fraction, divergence])
        stop = None if hyper.target_kl is None else divergence > KL_TOLERANCE * hyper.target_kl
        return Loss(policy_loss + hyper.vf_coef * value_loss, statistics, stop)

    def train(self) -> None:
        hyper = self._hyperparameters()
        sizes = check_count("n_epochs", self.n_epochs), check_count("batch_size", self.batch_size)
        result = self._fit(hyper, *sizes)
        columns = self._log_fit(result)
        if result.stopped and self.verbose >= 1:
            print(f"Early stopping at step {result.epochs - 1} due to reaching max kl: {columns['approx_kl'][-1]:.2f}")
        self.logger.record("train/approx_kl", fmean(columns["approx_kl"][result.last_epoch :]))
        self.logger.record("train/loss", columns["loss"][-1])
        for name in ("clip_range", "clip_range_vf"):
            if hyper[name] is not None:
                self.logger.record(f"train/{name}", hyper[name])

    def learn(
        self: Self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int = 1,
        tb_log_name: str = "PPO",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
        *,
        checkpoint_dir: Folder | None = None,
        checkpoint_every: int | None = None,
    ) -> Self:
        usual = total_timesteps, callback, log_interval, tb_log_name, reset_num_timesteps, progress_bar
        return super().learn(*usual, checkpoint_dir=checkpoint_dir, checkpoint_every=checkpoint_every)
