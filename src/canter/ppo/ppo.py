"""Proximal Policy Optimization (Schulman et al. 2017), with the clipped objective."""

import warnings
from collections.abc import Callable
from statistics import fmean
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from canter import replay
from canter.data.rollout import RolloutBuffer
from canter.data.samples import RolloutBufferSamples, row_weights
from canter.distributed.tensors import average
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.distributions.entries import averaged_entropy, entry_log_probs
from canter.ops.gradients import NORM_SLACK
from canter.ops.losses import batch_mean, clipped_surrogate, dual_clipped, kl_estimate, larger_value_error, value_error
from canter.ops.returns import standardize
from canter.ops.schedules import FloatSchedule, Schedule
from canter.ppo import options
from canter.ppo.base import BasePPO
from canter.training.callbacks import MaybeCallback
from canter.training.hyper import Hyper, check_count
from canter.training.minibatches import Loss, Remainder, check_remainder
from canter.training.on_policy import ACTION_SPACES, Evaluation
from canter.training.resume import Folder

Self = TypeVar("Self", bound="PPO")

KL_TOLERANCE = 1.5
"""By default, an update stops when the divergence is this many times `target_kl`."""


class PPO(BasePPO):
    """Takes several epochs of small steps on each rollout, with no gain from moving an action's probability far.

    The arguments not listed here are those of `OnPolicyAlgorithm` and `BaseAlgorithm`.

    :param batch_size: steps in a minibatch. The last of an epoch may have fewer.
    :param n_epochs: passes over each rollout.
    :param clip_range: how far from 1 the ratio of new to old probability may go and still count.
    :param clip_range_vf: how far a value may move from its old one and still count, in units of return.
    :param normalize_advantage: standardise the advantages, by default those of each minibatch.
    :param max_grad_norm: None leaves gradients as they are.
    :param target_kl: stop an update early, once the policy has moved well past this divergence.
    :param variant: take the defaults of another library's PPO, for images or for other observations, in place of those
        in this signature. docs/variants.md lists them, with a formula for each option below.
    :param value_loss_scale: multiplies the value loss, as `vf_coef` does, and its logged value too.
    :param value_clip: which value error counts: the plain one, the clipped one, or the larger. The range is
        `clip_range_vf`, or else `clip_range`. None is "clipped_only" if there is a `clip_range_vf`, and else "none".
    :param dual_clip: where the advantage is negative, the ratio counts as at most this.
    :param advantage_std_ddof: 1 standardises by the sample's deviation, and 0 by the population's.
    :param truncation: whether an episode that is cut short is still worth its last observation's value.
    :param bootstrap_obs: "current" takes the value before the step for that, and at the end of each rollout too.
    :param recompute_advantage: estimate advantages and targets anew before each epoch but the first.
    :param return_scaling: the critic learns returns divided by their running deviation, `return_scale`.
    :param ratio: "per_entry" clips a ratio for each number, branch or switch of an action, and averages their losses.
    :param entropy_reduction: "mean_continuous" averages the entropies of continuous entries, and adds the others'.
    :param advantage_scope: whether advantages are standardised in each minibatch, or once for the whole rollout.
    :param time_horizon: advantages look no further than segments of this many steps, and then to the critic.
    :param networks: "mlagents" builds ML-Agents' networks, which normalise their inputs, for a policy given by name.
    :param adam_eps: Adam's epsilon. For this and every option below, None leaves the policy's own.
    :param adam_eps_mode: "tf1" adds it before the correction for bias, as TensorFlow does.
    :param grad_clip_mode: "torch" adds 1e-6 to the gradient's norm when it clips, and "tf1" nothing.
    :param minibatch_remainder: what becomes of a short last minibatch. "merge" joins it to the one before.
    :param kl_stop: whether `target_kl` is checked before each step, after each epoch, or never.
    :param kl_stop_factor: the limit is this many times `target_kl`.
    :param kl_estimator: of the divergence, for that check and for the log.
    :param schedule_timing: whether an update's schedules see the progress from before its rollout, or from after it.
    :param update_count: whether `learn` rounds its steps up or down to whole rollouts.
    :param clamp_progress: if false, the last update may see a negative progress, as in Stable-Baselines3.
    :param policy_head_gain: of the action head's orthogonal weights. "default" is PyTorch's own initialisation.
    :param value_head_gain: the same for the value head.
    :param log_std_init: the first log standard deviation of continuous actions.
    :param action_bounds: "clip" clips actions to their Box. "clip_rescale" clips to [-1, 1], and stretches that to it.
        "clip3_rescale" does so with [-3, 3].
    :param pixel_divisor: what uint8 images are divided by.
    """

    coefficients = ("clip_range", "clip_range_vf", "target_kl", "normalize_advantage")
    _statistics = ("policy_gradient_loss", "value_loss", "clip_fraction", "approx_kl")

    @options.noting_arguments()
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
        reward_signals: Any = None,
        variant: options.Variant | None = None,
        value_loss_scale: float = 1.0,
        value_clip: options.ValueClip | None = None,
        dual_clip: float | None = None,
        advantage_std_ddof: int = 1,
        truncation: options.Truncation = "bootstrap",
        bootstrap_obs: options.BootstrapObs = "next",
        recompute_advantage: bool = False,
        return_scaling: bool = False,
        adam_eps: float | None = None,
        adam_eps_mode: options.Framework | None = None,
        grad_clip_mode: options.Framework = "torch",
        minibatch_remainder: Remainder = "keep",
        kl_stop: options.KlStop = "minibatch",
        kl_stop_factor: float = KL_TOLERANCE,
        kl_estimator: options.KlEstimator = "k3",
        schedule_timing: options.ScheduleTiming = "after_rollout",
        update_count: options.UpdateCount = "ceil",
        clamp_progress: bool = True,
        policy_head_gain: options.Gain | None = None,
        value_head_gain: options.Gain | None = None,
        log_std_init: float | None = None,
        action_bounds: options.ActionBounds | None = None,
        pixel_divisor: float | None = None,
        ratio: options.Ratio = "joint",
        entropy_reduction: options.EntropyReduction = "sum",
        advantage_scope: options.AdvantageScope = "minibatch",
        time_horizon: int | None = None,
        networks: options.Networks = "default",
    ) -> None:
        arguments, given = dict(locals()), vars(self).pop("_given")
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
        self.batch_size = check_count("batch_size", batch_size)
        self.n_epochs = check_count("n_epochs", n_epochs)
        self.clip_range: Any = clip_range
        self.clip_range_vf: Any = clip_range_vf
        self.normalize_advantage = normalize_advantage
        self.target_kl = target_kl
        self._settle_options(arguments, given)
        if self.normalize_advantage and self.batch_size == 1 and self.advantage_scope == "minibatch":
            raise AssertionError("`batch_size` must be greater than 1: one advantage alone cannot be normalised.")
        keeps_remainder = self.minibatch_remainder == "keep"
        self._check_rollout_size(self.batch_size if keeps_remainder else 1, self.normalize_advantage, stacklevel=5)
        if (
            self.minibatch_remainder == "error"
            and env is not None
            and not getattr(self.policy_class, "is_recurrent", 0)
        ):
            check_remainder(self.n_steps * self.n_envs, self.batch_size)
        if _init_setup_model:
            self._setup_model()

    _later_options = options.defaults_in(__init__)

    def _setup_model(self) -> None:
        super()._setup_model()
        self.clip_range, self.clip_range_vf = self.clip_range, self.clip_range_vf  # now they become schedules

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("clip_range", "clip_range_vf") and value is not None and "policy" in vars(self):
            if name == "clip_range_vf" and not callable(value) and value <= 0:
                raise AssertionError("`clip_range_vf` must be positive; None turns value clipping off.")
            value = FloatSchedule(value)
        super().__setattr__(name, value)

    def _hyperparameters(self) -> dict[str, Any]:
        """A number that is at its default is None, so that a program has no input and no operator for it."""
        return super()._hyperparameters() | {
            "value_loss_scale": None if self.value_loss_scale == 1 else self.value_loss_scale,
            "value_clip": self.value_clip,
            "dual_clip": self.dual_clip,
            "advantage_std_ddof": self.advantage_std_ddof,
            "kl_stop": self.kl_stop,
            "kl_stop_factor": None if self.kl_stop_factor == KL_TOLERANCE else self.kl_stop_factor,
            "kl_estimator": self.kl_estimator,
            "entropy_reduction": self.entropy_reduction,
            "advantage_scope": self.advantage_scope,
            "ranks": self._ranks,
        }

    def _as_judged(self, batch: Any, evaluation: Evaluation, hyper: Hyper) -> tuple[Any, Evaluation]:
        """The ratio goes by what the rollout has stored."""
        if hyper.entropy_reduction != "sum":
            entropy = averaged_entropy(self.policy.action_dist, self.action_space, evaluation.entropy)
            evaluation = evaluation._replace(entropy=entropy)
        if batch.old_log_prob.numel() > len(evaluation.log_prob):
            entries = entry_log_probs(self.policy.action_dist, batch.actions, evaluation.log_prob)
            evaluation = evaluation._replace(log_prob=entries)
            batch = batch._replace(old_log_prob=batch.old_log_prob.reshape(entries.shape))
        return batch, evaluation

    def _policy_and_value_losses(self, batch: RolloutBufferSamples, evaluation: Evaluation, hyper: Hyper) -> Loss:
        advantages, weights = batch.advantages, row_weights(batch)
        if hyper.normalize_advantage and hyper.advantage_scope == "minibatch":
            advantages = standardize(advantages, hyper.advantage_std_ddof, hyper.ranks)
        log_ratio = evaluation.log_prob - batch.old_log_prob
        ratio = log_ratio.exp()
        if by_entry := ratio.dim() > 1:
            advantages = advantages[:, None]
        losses = clipped_surrogate(ratio, advantages, hyper.clip_range)
        if hyper.dual_clip is not None:
            losses = dual_clipped(losses, advantages, hyper.dual_clip)
        policy_loss = batch_mean(losses, weights)
        value_loss = _value_loss(evaluation.values, batch, hyper, weights)
        with torch.no_grad():
            clip_fraction = batch_mean(((ratio - 1).abs() > hyper.clip_range).to(ratio.dtype), weights)
            divergences = kl_estimate(ratio, log_ratio, hyper.kl_estimator)
            divergence = batch_mean(divergences.sum(1) if by_entry else divergences, weights)
            statistics = torch.stack([policy_loss, value_loss, clip_fraction, divergence])
        factor = KL_TOLERANCE if hyper.kl_stop_factor is None else hyper.kl_stop_factor
        may_stop = hyper.target_kl is not None and hyper.kl_stop == "minibatch"
        if may_stop and hyper.ranks > 1:
            divergence = average(divergence)
        stop = divergence > factor * hyper.target_kl if may_stop else None
        return Loss(policy_loss + hyper.vf_coef * value_loss, statistics, stop)

    def train(self) -> None:
        hyper = self._hyperparameters()
        epochs, batch_size = check_count("n_epochs", self.n_epochs), check_count("batch_size", self.batch_size)
        if self.advantage_scope == "rollout":
            self._standardize_rollout()
        result = self._fit(
            hyper,
            epochs,
            batch_size,
            remainder=self.minibatch_remainder,
            norm_slack=NORM_SLACK if self.grad_clip_mode == "torch" else 0.0,
            between_epochs=self._between_epochs(hyper["target_kl"]),
        )
        columns = self._log_fit(result)
        if (result.stopped or result.epochs < epochs) and self.verbose >= 1:
            print(f"Early stopping at step {result.epochs - 1} due to reaching max kl: {columns['approx_kl'][-1]:.2f}")
        self.logger.record("train/approx_kl", fmean(columns["approx_kl"][result.last_epoch :]))
        self.logger.record("train/loss", columns["loss"][-1])
        for name in ("clip_range", "clip_range_vf"):
            if hyper[name] is not None:
                self.logger.record(f"train/{name}", hyper[name])
        if self.return_scaling:
            self.logger.record("train/return_scale", self.return_scale)

    def _standardize_rollout(self) -> None:
        if self.normalize_advantage:
            old = self.rollout_buffer.advantages
            new = standardize(torch.tensor(old).flatten(), self.advantage_std_ddof, self._ranks)
            self.rollout_buffer.advantages = new.numpy().reshape(old.shape)

    def _between_epochs(self, target_kl: float | None) -> Callable[[np.ndarray], bool] | None:
        """None if there is nothing to do there, and all the epochs can be one program."""
        limit = self.kl_stop_factor * target_kl if target_kl is not None and self.kl_stop == "epoch" else None
        rollout = self._varied_rollout() if self.recompute_advantage else None
        recomputed = rollout if rollout is not None and rollout.recomputes else None
        if self.recompute_advantage and recomputed is None:
            message = "recompute_advantage has no effect until the next rollout that the model collects by itself."
            warnings.warn(message, stacklevel=3)

        def go_on(statistics: np.ndarray) -> bool:
            if limit is not None and statistics[self._statistics.index("approx_kl")] > limit:
                return False
            if recomputed is not None:
                recomputed.recompute()
                if self._ranks > 1:
                    self._runtime.team.pool_statistics()
                if self.advantage_scope == "rollout":
                    self._standardize_rollout()
            return True

        return None if limit is None and recomputed is None else go_on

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


def _value_loss(values: Tensor, batch: RolloutBufferSamples, hyper: Hyper, weights: Tensor | None) -> Tensor:
    clip = hyper.clip_range if hyper.clip_range_vf is None else hyper.clip_range_vf
    if hyper.value_clip == "max":
        errors = larger_value_error(values, batch.returns, batch.old_values, clip)
    else:
        errors = value_error(values, batch.returns, batch.old_values, None if hyper.value_clip == "none" else clip)
    if weights is not None and len(errors) > len(weights):  # a value for each reward signal
        errors = errors.reshape(len(weights), -1).mean(1)
    loss = batch_mean(errors, weights)
    return loss if hyper.value_loss_scale is None else hyper.value_loss_scale * loss
