"""Each algorithm's parameters by Tianshou's names and with its defaults, and what they are in canter."""

import copy
import math
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
from gymnasium import spaces

from canter.experiment.builders.config import SamplingConfig
from canter.experiment.builders.factories import (
    AutoAlphaFactoryDefault,
    LRSchedulerFactoryLinear,
    MaxActionScaled,
    MaxActionScaledGaussian,
)
from canter.experiment.builders.parts import NotSupportedError, Part, require_defaults, require_known_fields
from canter.experiment.errors import RunError, shown
from canter.nets.distributions import DistFn
from canter.ops.schedules import LinearSchedule, Schedule
from canter.training.action_noise import ActionNoise, NormalActionNoise

_NORMALIZE = "with_normalization() scales rewards by the running deviation of the return."
_FRACTIONS = ("discount_factor", "gamma", "gae_lambda", "tau", "backtrack_coeff")
_DEFAULT_NOISE = 0.1
_FIRST_LOG_STD = -0.5


@dataclass
class Translation:
    options: dict[str, Any] = field(default_factory=dict)
    """For the algorithm's constructor."""
    policy_kwargs: dict[str, Any] = field(default_factory=dict)
    attributes: dict[str, Any] = field(default_factory=dict)
    """To assign to the model."""
    deterministic_eval: bool = True


@dataclass(kw_only=True)
class Params(Part):
    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Refuses what makes no sense, and what canter cannot honour in any environment."""
        require_known_fields(self)
        for name, value in vars(self).items():
            most = 1 if name in _FRACTIONS else math.inf if name == "lr" or name.endswith("_lr") else None
            if most and not callable(value) and not (isinstance(value, Real) and 0 <= float(value) <= most):
                wanted = "a number from 0 to 1" if most == 1 else "a number of at least 0"
                raise RunError(f"{name} must be {wanted}, or a schedule, not {shown(value)}.")

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        raise NotImplementedError

    def _rate(self, prefix: str, sampling: SamplingConfig) -> float | Schedule:
        """`lr` with its scheduler, or `actor_lr` with its own, and so on."""
        rate, scheduler = getattr(self, f"{prefix}lr"), getattr(self, f"{prefix}lr_scheduler_factory")
        if scheduler is None:
            return rate
        if type(scheduler) is not LRSchedulerFactoryLinear or callable(rate):
            advice = f"Give a number and LRSchedulerFactoryLinear, or {prefix}lr as a function of the progress left."
            raise NotSupportedError.of(f"{prefix}lr_scheduler_factory", scheduler, advice)
        return LinearSchedule(rate, 0.0, (scheduler.sampling_config or sampling).total_steps / sampling.total_steps)


@dataclass(kw_only=True)
class _OnPolicyParams(Params):
    lr: float | Schedule = 1e-3
    lr_scheduler_factory: LRSchedulerFactoryLinear | None = None
    action_scaling: bool | Literal["default"] = "default"
    action_bound_method: Literal["clip", "tanh"] | None = "clip"
    discount_factor: float = 0.99
    reward_normalization: bool = False
    deterministic_eval: bool = False
    gae_lambda: float = 0.95
    max_batchsize: int = 256
    """Tianshou's limit on memory while it estimates values. It has no bearing on the result."""
    dist_fn: DistFn | None = None

    def check(self) -> None:
        super().check()
        if not isinstance(self, PPOParams):
            require_defaults(self, reward_normalization=_NORMALIZE)

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        rate = self._rate("", sampling)
        options = {"learning_rate": rate, "gamma": self.discount_factor, "gae_lambda": self.gae_lambda}
        policy: dict[str, Any] = {} if self.dist_fn is None else {"dist_fn": self.dist_fn}
        if isinstance(action_space, spaces.Box):
            require_defaults(self, action_bound_method="Actions are clipped; a dist_fn can squash them with tanh.")
            policy |= {"log_std_init": _FIRST_LOG_STD, "scale_actions": bool(self.action_scaling)}
        elif self.action_scaling is True:
            raise RunError(f"action_scaling=True is for Box actions, not for {action_space}.")
        return Translation(options, policy, deterministic_eval=self.deterministic_eval)


@dataclass(kw_only=True)
class A2CParams(_OnPolicyParams):
    vf_coef: float = 0.5
    ent_coef: float = 0.01
    max_grad_norm: float | None = None

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        limit = self.max_grad_norm or None
        made.options |= {"vf_coef": self.vf_coef, "ent_coef": self.ent_coef, "max_grad_norm": limit}
        return made


@dataclass(kw_only=True)
class PPOParams(A2CParams):
    eps_clip: float = 0.2
    dual_clip: float | None = None
    value_clip: bool = False
    advantage_normalization: bool = True
    recompute_advantage: bool = False

    def check(self) -> None:
        super().check()
        if self.dual_clip is not None and not (isinstance(self.dual_clip, Real) and self.dual_clip > 1):
            raise RunError(f"dual_clip must be None or a number above 1, not {shown(self.dual_clip)}.")

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        made.options |= {
            "clip_range": self.eps_clip,
            "normalize_advantage": self.advantage_normalization,
            "dual_clip": self.dual_clip,
            "value_clip": "max" if self.value_clip else None,
            "recompute_advantage": self.recompute_advantage,
            "return_scaling": self.reward_normalization,
        }
        return made


@dataclass(kw_only=True)
class TRPOParams(_OnPolicyParams):
    optim_critic_iters: int = 5
    actor_step_size: float = 0.5
    advantage_normalization: bool = True
    max_kl: float = 0.01
    backtrack_coeff: float = 0.8
    max_backtracks: int = 10

    def check(self) -> None:
        super().check()
        require_defaults(self, actor_step_size="The size of TRPO's step follows from max_kl.")

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        made.options |= {
            "target_kl": self.max_kl,
            "n_critic_updates": self.optim_critic_iters,
            "normalize_advantage": self.advantage_normalization,
            "line_search_shrinking_factor": self.backtrack_coeff,
            "line_search_max_iter": self.max_backtracks,
        }
        return made


@dataclass(kw_only=True)
class DQNParams(Params):
    lr: float | Schedule = 1e-3
    lr_scheduler_factory: LRSchedulerFactoryLinear | None = None
    discount_factor: float = 0.99
    estimation_step: int = 1
    target_update_freq: int = 0
    reward_normalization: bool = False
    is_double: bool = True
    clip_loss_grad: bool = False

    def check(self) -> None:
        super().check()
        require_defaults(self, reward_normalization=_NORMALIZE)

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        options = {"learning_rate": self._rate("", sampling), "gamma": self.discount_factor, "max_grad_norm": None}
        options |= {"n_steps": self.estimation_step, "double_q": self.is_double}
        attributes = {"target_update_freq": self.target_update_freq or 1, "huber_loss": self.clip_loss_grad}
        return Translation(options, attributes=attributes)


@dataclass(kw_only=True)
class _ActorCriticParams(Params):
    actor_lr: float | Schedule = 1e-3
    actor_lr_scheduler_factory: LRSchedulerFactoryLinear | None = None
    tau: float = 0.005
    gamma: float = 0.99
    estimation_step: int = 1

    def _shared(self, critic: str, sampling: SamplingConfig) -> Translation:
        options = {"tau": self.tau, "gamma": self.gamma, "n_steps": self.estimation_step}
        options |= {"learning_rate": self._rate("actor_", sampling)}  # type: ignore[dict-item]
        alike = all(getattr(self, f"actor_{name}") == getattr(self, critic + name) for name in _OF_A_RATE)
        return Translation(options, attributes={} if alike else {"critic_learning_rate": self._rate(critic, sampling)})


_OF_A_RATE = ("lr", "lr_scheduler_factory")


@dataclass(kw_only=True)
class _TwoCriticParams(_ActorCriticParams):
    critic1_lr: float | Schedule = 1e-3
    critic2_lr: float | Schedule = 1e-3
    critic1_lr_scheduler_factory: LRSchedulerFactoryLinear | None = None
    critic2_lr_scheduler_factory: LRSchedulerFactoryLinear | None = None

    def check(self) -> None:
        super().check()
        for name in _OF_A_RATE:
            first, second = getattr(self, f"critic1_{name}"), getattr(self, f"critic2_{name}")
            if first != second:
                advice = f"The critics have one optimizer, so it must equal critic1_{name}, which is {first!r}."
                raise NotSupportedError.of(f"critic2_{name}", second, advice)

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        return self._shared("critic1_", sampling)


@dataclass(kw_only=True)
class _BoxActions:
    exploration_noise: ActionNoise | MaxActionScaledGaussian | Literal["default"] | None = None
    action_scaling: bool | Literal["default"] = "default"
    action_bound_method: Literal["clip", "tanh"] | None = "clip"

    def _action_noise(self, space: spaces.Space) -> ActionNoise | None:
        """Checks the other two as well: these actors end in tanh, and their actions are always stretched."""
        if not isinstance(space, spaces.Box):
            raise RunError(f"{type(self).__name__} is for Box actions, not for {space}.")
        if self.action_bound_method not in ("clip", None):
            raise NotSupportedError.of("action_bound_method", self.action_bound_method, "The actor ends in tanh.")
        if not self.action_scaling and not ((space.low == -1).all() and (space.high == 1).all()):
            raise NotSupportedError.of("action_scaling", False, f"Actions are always stretched to {space}.")
        noise = self.exploration_noise
        if noise is None or isinstance(noise, ActionNoise):
            return copy.deepcopy(noise)
        if noise != "default" and not isinstance(noise, MaxActionScaledGaussian):
            choices = '"default", a MaxActionScaledGaussian or an ActionNoise'
            raise RunError(f"exploration_noise must be None, {choices}, not {shown(noise)}.")
        deviation = getattr(noise, "std_fraction", _DEFAULT_NOISE)
        return NormalActionNoise(np.zeros(space.shape), np.full(space.shape, deviation))


@dataclass(kw_only=True)
class DDPGParams(_ActorCriticParams, _BoxActions):
    critic_lr: float | Schedule = 1e-3
    critic_lr_scheduler_factory: LRSchedulerFactoryLinear | None = None

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = self._shared("critic_", sampling)
        made.options["action_noise"] = self._action_noise(action_space)
        return made


@dataclass(kw_only=True)
class TD3Params(_TwoCriticParams, _BoxActions):
    policy_noise: float | MaxActionScaled = 0.2
    noise_clip: float | MaxActionScaled = 0.5
    update_actor_freq: int = 2

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        made.options |= {
            "action_noise": self._action_noise(action_space),
            "policy_delay": self.update_actor_freq,
            "target_policy_noise": getattr(self.policy_noise, "value", self.policy_noise),
            "target_noise_clip": getattr(self.noise_clip, "value", self.noise_clip),
        }
        return made


@dataclass(kw_only=True)
class _SoftParams(_TwoCriticParams):
    alpha: float | AutoAlphaFactoryDefault = 0.2

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        made.options["ent_coef"] = self.alpha
        if isinstance(self.alpha, AutoAlphaFactoryDefault):
            made.options["ent_coef"], made.attributes["ent_coef_learning_rate"] = "auto", self.alpha.lr
        return made


@dataclass(kw_only=True)
class SACParams(_SoftParams, _BoxActions):
    deterministic_eval: bool = True

    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        made = super().translate(action_space, sampling)
        made.options["action_noise"] = self._action_noise(action_space)
        made.deterministic_eval = self.deterministic_eval
        return made


@dataclass(kw_only=True)
class DiscreteSACParams(_SoftParams):
    def translate(self, action_space: spaces.Space, sampling: SamplingConfig) -> Translation:
        if not isinstance(action_space, spaces.Discrete):
            raise RunError(f"DiscreteSACParams is for Discrete actions, not for {action_space}.")
        return super().translate(action_space, sampling)
