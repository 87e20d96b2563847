"""When it is certain that none of the user's code runs, so that nothing can change behind a program's back."""

from __future__ import annotations

from types import FunctionType
from typing import TYPE_CHECKING, Any

from canter.envs.sealed import runs_no_user_code
from canter.ops.schedules import OWN_SCHEDULES, ConstantSchedule, FloatSchedule
from canter.training.callbacks import CallbackList, ProgressBarCallback, reads_locals

if TYPE_CHECKING:
    from canter.training.base import BaseAlgorithm
    from canter.training.off_policy import OffPolicyAlgorithm
    from canter.training.on_policy import OnPolicyAlgorithm

_LIBRARIES = ("canter.", "torch.", "abc", "typing", "collections.")


def is_stock_method(method: Any) -> bool:
    function = getattr(method, "__func__", method)
    return type(function) is FunctionType and function.__globals__.get("__name__", "").startswith(_LIBRARIES)


_STOCK_MEMBERS: dict[int, Any] = {}
"""By `id`, the methods of canter's classes that have been looked at. A model has hundreds."""


def _is_stock(thing: Any) -> bool:
    """Whether it has no method of the user's: inherited, patched into a class, or set on the object."""
    cls = type(thing)
    if not cls.__module__.startswith("canter."):
        return False
    for base in cls.__mro__[:-1]:
        for member in filter(callable, vars(base).values()):
            if id(member) not in _STOCK_MEMBERS:
                if not is_stock_method(member):
                    return False
                _STOCK_MEMBERS[id(member)] = member
    return all(is_stock_method(value) for name, value in vars(thing).items() if callable(value) and hasattr(cls, name))


def is_plain_schedule(option: Any, schedules: tuple[type, ...] = OWN_SCHEDULES) -> bool:
    inner = option.value_schedule if type(option) is FloatSchedule else option
    return not callable(inner) or type(inner) in schedules


def is_constant(option: Any) -> bool:
    return is_plain_schedule(option, (ConstantSchedule,))


def only_draws(callback: Any) -> bool:
    if type(callback) is CallbackList:
        return all(map(only_draws, callback.callbacks))
    return type(callback) is ProgressBarCallback and not reads_locals(callback)


def rollout_is_sealed(model: Any, env: Any, callback: Any, buffer: Any) -> bool:
    """Whether all that runs in Python between a rollout's first step and its last is canter's or Gymnasium's."""
    if not (only_draws(callback) and runs_no_user_code(env) and is_plain_schedule(model.gamma)) or model.use_masking:
        return False
    policy = model.policy
    return all(
        map(is_stock_method, (buffer.add, model._update_info_buffer, policy.to_env_actions, policy.unscale_action))
    )


def _training_is_sealed(model: BaseAlgorithm, callback: Any, buffer: Any) -> bool:
    """Whether that is so of updating and logging too."""
    logger = model.logger
    return (
        rollout_is_sealed(model, model.env, callback, buffer)
        and all(is_plain_schedule(getattr(model, name, None)) for name in model._schedule_names)
        and all(map(_is_stock, (model, buffer, logger, *logger.output_formats)))
        and all(map(_switches_plainly, model.policy.modules()))
    )


def _switches_plainly(module: Any) -> bool:
    methods = module.train, module.__setattr__, getattr(module, "set_training_mode", module.train)
    return all(map(is_stock_method, methods))


def on_policy_is_sealed(model: OnPolicyAlgorithm, callback: Any) -> bool:
    # gSDE's noise is drawn eagerly at the start of each rollout.
    return not model.use_sde and _training_is_sealed(model, callback, model.rollout_buffer)


def off_policy_is_sealed(model: OffPolicyAlgorithm, callback: Any) -> bool:
    if model.param_noise or not _training_is_sealed(model, callback, model.replay_buffer):
        return False
    policy, noise = model.policy, model.action_noise
    methods = [policy.predict, policy.obs_to_tensor, policy.scale_action]
    methods += [policy.actor.get_std] if model.use_sde else []
    return (
        all(map(is_stock_method, methods))
        and all(_is_stock(part) for part in (noise, *getattr(noise, "noises", ())) if part is not None)
        and is_plain_schedule(getattr(model.replay_buffer, "beta", None))
        and getattr(model.action_space.sample, "__module__", "").startswith("gymnasium.")
    )
