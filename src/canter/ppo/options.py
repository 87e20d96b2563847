"""The options in which implementations of PPO differ: what each may be, and how a constructor learns which it got."""

import functools
import inspect
import math
from collections.abc import Callable
from numbers import Real
from typing import Any, Literal, TypeVar, get_args

import numpy as np

from canter.ops.schedules import linear_between, written_ends
from canter.ppo.variants import VARIANTS
from canter.training.hyper import check_count
from canter.training.minibatches import Remainder

Constructor = TypeVar("Constructor", bound=Callable[..., None])
Check = Callable[[str, Any], Any]

Variant = Literal["sb3", "cleanrl", "baselines", "tianshou", "mlagents"]
ValueClip = Literal["none", "clipped_only", "max"]
Truncation = Literal["bootstrap", "terminal"]
BootstrapObs = Literal["next", "current"]
Framework = Literal["torch", "tf1"]
ScheduleTiming = Literal["after_rollout", "before_rollout"]
UpdateCount = Literal["ceil", "floor"]
KlStop = Literal["minibatch", "epoch", "none"]
KlEstimator = Literal["k3", "k2"]
ActionBounds = Literal["clip", "clip_rescale", "clip3_rescale"]
Ratio = Literal["joint", "per_entry"]
EntropyReduction = Literal["sum", "mean_continuous"]
AdvantageScope = Literal["minibatch", "rollout"]
Networks = Literal["default", "mlagents"]
Gain = float | Literal["default"]


def _one_of(*choices: Any) -> Check:
    def check(name: str, value: Any) -> Any:
        if not isinstance(value, str | Real | np.bool_) or value not in choices:
            raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
        return choices[choices.index(value)]

    return check


def _number(wanted: str, holds: Callable[[float], bool] = math.isfinite, word: str | None = None) -> Check:
    def check(name: str, value: Any) -> Any:
        if isinstance(value, str) and value == word:
            return value
        if isinstance(value, bool) or not isinstance(value, Real) or not holds(float(value)):
            raise ValueError(f"{name} must be {wanted}, not {value!r}.")
        return float(value)

    return check


def _or_none(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


_SWITCH = _one_of(False, True)
_POSITIVE = _number("a number above 0", lambda number: 0 < number < math.inf)
_NOT_NEGATIVE = _number("a number of at least 0", lambda number: 0 <= number < math.inf)
_GAIN = _number("a number of at least 0, or 'default'", lambda number: 0 <= number < math.inf, "default")

CHECKS: dict[str, Check] = {
    "variant": _or_none(_one_of(*VARIANTS)),
    "value_loss_scale": _NOT_NEGATIVE,
    "value_clip": _or_none(_one_of(*get_args(ValueClip))),
    "dual_clip": _or_none(_number("None or a number above 1", lambda number: 1 < number < math.inf)),
    "advantage_std_ddof": _one_of(0, 1),
    "truncation": _one_of(*get_args(Truncation)),
    "bootstrap_obs": _one_of(*get_args(BootstrapObs)),
    "recompute_advantage": _SWITCH,
    "return_scaling": _SWITCH,
    "adam_eps": _or_none(_NOT_NEGATIVE),
    "adam_eps_mode": _or_none(_one_of(*get_args(Framework))),
    "grad_clip_mode": _one_of(*get_args(Framework)),
    "minibatch_remainder": _one_of(*get_args(Remainder)),
    "kl_stop": _one_of(*get_args(KlStop)),
    "kl_stop_factor": _POSITIVE,
    "kl_estimator": _one_of(*get_args(KlEstimator)),
    "schedule_timing": _one_of(*get_args(ScheduleTiming)),
    "update_count": _one_of(*get_args(UpdateCount)),
    "clamp_progress": _SWITCH,
    "policy_head_gain": _or_none(_GAIN),
    "value_head_gain": _or_none(_GAIN),
    "log_std_init": _or_none(_number("a finite number")),
    "action_bounds": _or_none(_one_of(*get_args(ActionBounds))),
    "pixel_divisor": _or_none(_POSITIVE),
    "ratio": _one_of(*get_args(Ratio)),
    "entropy_reduction": _one_of(*get_args(EntropyReduction)),
    "advantage_scope": _one_of(*get_args(AdvantageScope)),
    "time_horizon": _or_none(check_count),
    "networks": _one_of(*get_args(Networks)),
}
"""For each option, a function of its name and a value, which raises or returns the value to keep."""


def as_schedule(name: str, text: str) -> Any:
    """The schedule that a preset writes as "lin_3e-4" or "lin_0.2_to_0.1". Other text is left to be refused."""
    if not (written := written_ends(text)):
        return text
    try:
        ends = list(map(float, written))
    except ValueError:
        ends = [math.nan]
    if not all(0 <= number < math.inf for number in ends):
        raise ValueError(f'{name} must have a number of at least 0 after "lin_", as in "lin_3e-4", not {text!r}.')
    return linear_between(*ends)


def defaults_in(constructor: Callable[..., None]) -> dict[str, Any]:
    parameters = inspect.signature(constructor).parameters
    return {name: parameters[name].default for name in CHECKS}


def noting_arguments(options_from: Callable[..., None] | None = None) -> Callable[[Constructor], Constructor]:
    """Has a constructor leave the names of the arguments that its caller gave in `_given`, unless a subclass's has.

    That is how a value which happens to be the default still wins over a preset.

    :param options_from: the constructor whose options this one's `**options` stand for, to be listed in its signature.
    """

    def decorate(constructor: Any) -> Any:
        signature = inspect.signature(constructor)
        parameters = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        if options_from is not None:
            parameters += [each for each in inspect.signature(options_from).parameters.values() if each.name in CHECKS]
        names = [each.name for each in parameters[1:]]

        @functools.wraps(constructor)
        def construct(self: Any, *args: Any, **kwargs: Any) -> None:
            vars(self).setdefault("_given", {*names[: len(args)], *kwargs})
            constructor(self, *args, **kwargs)

        vars(construct)["__signature__"] = signature.replace(parameters=parameters)
        construct.__annotations__ = {each.name: each.annotation for each in parameters[1:]}
        for name in ("__defaults__", "__kwdefaults__"):
            setattr(construct, name, getattr(constructor, name))
        return construct

    return decorate
