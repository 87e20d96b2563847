"""What surrounds PPO's update in each variant: the choice of a preset, the kind of rollout, and the course of a run."""

import math
import warnings
from collections.abc import Collection
from typing import Any

from torch import Tensor

from canter.nets.distributions.entries import entry_log_probs
from canter.ppo import options
from canter.ppo.networks import MLAGENTS_KEYWORDS, mlagents_policy, why_not_mlagents
from canter.ppo.options import CHECKS, as_schedule
from canter.ppo.rollouts import NO_RETURNS_YET, VariedInformedRollout, VariedRollout, advance_critic, return_scale
from canter.ppo.shaping import SHAPING, Unfit, limits_actions, shape, shaping_option, stretches_actions
from canter.ppo.variants import family_of, preset, preset_under, said_by_policy_kwargs
from canter.training.callbacks import BaseCallback, MaybeCallback
from canter.training.minibatches import Remainder
from canter.training.on_policy import OnPolicyAlgorithm
from canter.training.rollouts import Rollout

_SB3 = preset("sb3", "mujoco")
_OF_ROLLOUTS = ("truncation", "bootstrap_obs", "recompute_advantage", "return_scaling", "ratio", "time_horizon")


class BasePPO(OnPolicyAlgorithm):
    """Holds the options in which implementations differ. `PPO` lists them."""

    _assigned_after_loading = ("variant", "networks", "reward_signals", *SHAPING)
    _return_moments = NO_RETURNS_YET
    _steps_left_out: float = 0
    """Those that `learn` was asked for, and that do not fill a rollout, if `update_count` leaves them out."""

    variant: options.Variant | None
    value_loss_scale: float
    dual_clip: float | None
    advantage_std_ddof: int
    truncation: options.Truncation
    bootstrap_obs: options.BootstrapObs
    recompute_advantage: bool
    return_scaling: bool
    grad_clip_mode: options.Framework
    minibatch_remainder: Remainder
    kl_stop: options.KlStop
    kl_stop_factor: float
    kl_estimator: options.KlEstimator
    schedule_timing: options.ScheduleTiming
    update_count: options.UpdateCount
    clamp_progress: bool
    ratio: options.Ratio
    entropy_reduction: options.EntropyReduction
    advantage_scope: options.AdvantageScope
    time_horizon: int | None
    networks: options.Networks
    clip_range_vf: Any

    policy_head_gain = shaping_option("policy_head_gain")
    value_head_gain = shaping_option("value_head_gain")
    log_std_init = shaping_option("log_std_init")
    adam_eps = shaping_option("adam_eps")
    adam_eps_mode = shaping_option("adam_eps_mode")
    action_bounds = shaping_option("action_bounds")
    pixel_divisor = shaping_option("pixel_divisor")

    @property
    def value_clip(self) -> options.ValueClip:
        """Given None, it follows `clip_range_vf` as in Stable-Baselines3."""
        return vars(self)["value_clip"] or ("none" if self.clip_range_vf is None else "clipped_only")

    @value_clip.setter
    def value_clip(self, value: options.ValueClip | None) -> None:
        vars(self)["value_clip"] = value

    @property
    def return_scale(self) -> float:
        """What the critic's output is multiplied by, to be in units of reward."""
        return return_scale(self._return_moments) if self.return_scaling else 1.0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in CHECKS:
            value = CHECKS[name](name, value)
            if name == "variant" and "policy" in vars(self) and value != self.variant:
                raise AttributeError(
                    "A variant includes the first weights, so it can be given only to a new model. Assign single "
                    "options, or make a new model and give it this one's weights with `set_parameters`."
                )
            if name == "networks" and "policy" in vars(self) and value != self.networks:
                raise AttributeError("networks says what the policy is, so it can be given only to a new model.")
        elif type(value) is str and name in ("learning_rate", "clip_range", "ent_coef"):
            value = as_schedule(name, value)
        super().__setattr__(name, value)

    def _settle_options(self, arguments: dict[str, Any], given: Collection[str]) -> None:
        """Assigns the constructor's `arguments`, and then what the variant has for those that were not `given`."""
        for name in CHECKS:
            setattr(self, name, arguments[name])
        for name, value in said_by_policy_kwargs(self.policy_kwargs).items():
            if vars(self)[name] not in (None, value):
                message = f"{name}={vars(self)[name]!r} has no effect, since policy_kwargs makes it {value!r}."
                warnings.warn(message, stacklevel=5)
            setattr(self, name, None)
        if self.variant is not None and self.env is not None:  # without one, the options are about to be loaded
            chosen = {name: arguments[name] for name in given if name in arguments}
            for name, value in preset_under(
                self.variant, family_of(self.observation_space), chosen, self.n_envs
            ).items():
                if not _is_left_open(name, value):
                    setattr(self, name, value)
        if self.networks == "mlagents":
            if problem := why_not_mlagents(arguments["policy"], self.policy_kwargs, self.use_sde):
                raise ValueError(f'networks="mlagents" cannot take effect: {problem}.')
            self.policy_class, self.policy_kwargs = mlagents_policy(arguments["policy"], self.policy_kwargs)
        elif isinstance(arguments["policy"], str) and (theirs := self.policy_kwargs.keys() & MLAGENTS_KEYWORDS.keys()):
            problem = why_not_mlagents(arguments["policy"], self.policy_kwargs, self.use_sde)
            advice = f"cannot take effect: {problem}" if problem else "is not set"
            raise TypeError(f'policy_kwargs has {", ".join(sorted(theirs))}, for networks="mlagents", which {advice}.')
        if self.value_clip == "none" and self.clip_range_vf is not None:
            warnings.warn('clip_range_vf has no effect with value_clip="none".', stacklevel=5)

    def _from_data(self) -> None:
        super()._from_data()
        attributes = vars(self)
        attributes.update({name: check(name, attributes[name]) for name, check in CHECKS.items()})
        mean, variance, count = map(float, self._return_moments)
        if not (math.isfinite(mean + variance + count) and min(variance, count) >= 0):
            raise ValueError(f"The statistics of return_scaling cannot be {self._return_moments}.")

    def _place_policy(self) -> None:
        for name in SHAPING:
            try:
                shape(self.policy, name, vars(self)[name])
            except Unfit as problem:
                warnings.warn(str(problem), stacklevel=7)
                vars(self)[name] = None
        super()._place_policy()

    def _departures_from_sb3(self) -> dict[str, Any]:
        """The options without which this model would act or learn otherwise from now on."""
        idle = {"variant", "clamp_progress", "kl_estimator", "adam_eps", "policy_head_gain", "value_head_gain"}
        idle |= {"log_std_init", "networks"}
        idle |= set() if stretches_actions(self.policy) or limits_actions(self.policy) else {"action_bounds"}
        if vars(self)["target_kl"] is None:
            idle |= {"kl_stop", "kl_stop_factor"}
        else:
            idle.remove("kl_estimator")
        usual = _SB3 | ({} if self.clip_range_vf is None else {"value_clip": "clipped_only"})
        return {name: getattr(self, name) for name in CHECKS if name not in idle and getattr(self, name) != usual[name]}

    # Rollouts

    def _varied_options(self) -> list[str]:
        return [name for name in _OF_ROLLOUTS if getattr(self, name) != _SB3[name]]

    def _rollout_class(self) -> type[Rollout]:
        usual = super()._rollout_class()
        if not self._varied_options():
            return usual
        return VariedRollout if usual is Rollout else VariedInformedRollout

    def _act_by_entry(self, obs: Any, masks: Tensor | None = None, *memory: Tensor) -> tuple[Tensor, ...]:
        actions, values, joint, *states = self._act(obs, masks, *memory)
        return actions, values, entry_log_probs(self.policy.action_dist, actions, joint), *states

    def _advance_critic(self, obs: Any, starts: Tensor, *memory: Tensor) -> tuple[Tensor, ...]:
        return advance_critic(self.policy, obs, starts, *memory)

    def _varied_rollout(self) -> VariedRollout | None:
        """What collected the rollout in the buffer, if that was by any of the options."""
        rollout = self._runtime.rollout
        return rollout if rollout is not None and rollout.is_in(self.rollout_buffer) else None

    def _iterate(self, callback: BaseCallback, iteration: int, log_interval: int | None) -> bool:
        if self.schedule_timing == "before_rollout":
            self._set_progress(self._progress_before(self.num_timesteps, self._total_timesteps))
        varied, self._runtime.rollout = self._varied_options(), None
        goes_on = super()._iterate(callback, iteration, log_interval)
        if goes_on and varied and self._runtime.rollout is None and varied == self._varied_options():
            ignored = ", ".join(f"{name}={getattr(self, name)!r}" for name in varied)
            name = type(self).__name__
            warnings.warn(f"{name} collects rollouts in its own way, so these have no effect: {ignored}.", stacklevel=2)
        return goes_on

    # The course of a run

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        rows, left_out = self.n_steps * vars(self).get("n_envs", 1) * self._ranks, 0
        if self.update_count == "floor" and 0 < total_timesteps < math.inf:
            left_out = total_timesteps % rows
            if total_timesteps < rows:
                warnings.warn(
                    f'Nothing will be learned: update_count="floor" takes only whole rollouts, of {rows} steps, and '
                    f'{total_timesteps} steps were asked for. Ask for more, or choose update_count="ceil".',
                    stacklevel=2,
                )
        if left_out != self._steps_left_out:
            self._steps_left_out = left_out
        usual = callback, reset_num_timesteps, tb_log_name, progress_bar
        return super()._setup_learn(total_timesteps - left_out, *usual)

    def _update_current_progress_remaining(self, num_timesteps: int, total_timesteps: int) -> None:
        if self.schedule_timing == "before_rollout":
            began = max(num_timesteps - self.n_steps * self.n_envs * self._ranks, self._num_timesteps_at_start)
            self._set_progress(self._progress_before(began, total_timesteps))
        else:
            self._set_progress(1.0 - num_timesteps / (total_timesteps + self._steps_left_out))

    def _progress_before(self, began: int, last_step: int) -> float:
        """For the rollout that begins at this step. The run is measured to the end of its last rollout."""
        overshoot = (began - last_step) % (self.n_steps * self.n_envs * self._ranks) if last_step < math.inf else 0
        return 1.0 - began / (last_step + overshoot)

    def _set_progress(self, progress: float) -> None:
        vars(self)["_current_progress_remaining"] = min(max(progress, 0.0) if self.clamp_progress else progress, 1.0)


def _is_left_open(name: str, value: Any) -> bool:
    """Where a preset has what the stock policy has anyway, a policy of the user's keeps its own choice."""
    if name == "value_clip":
        return value != "max"
    return name in SHAPING and name != "adam_eps" and value == _SB3[name]
