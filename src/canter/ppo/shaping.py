"""The options of PPO that are matters of its policy and optimizer.

Each is applied to a finished policy, which may therefore be of any class, and is read back from there.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from gymnasium import spaces
from torch import nn
from torch.optim import Adam, AdamW

from canter.envs.spaces import is_image_space
from canter.envs.structure import leaves
from canter.nets.actor_critic import ActorCriticPolicy
from canter.nets.policies import BasePolicy
from canter.nets.preprocessing import PIXEL_DIVISOR
from canter.ops.dynamo import without_dynamo
from canter.ops.optimizers import AdamTFLike, why_not_recordable

_ACTION_LIMIT = 3.0


class Unfit(ValueError):
    """The policy cannot take an option. The message completes "... cannot take effect: "."""


class Shaping(NamedTuple):
    read: Callable[[Any], Any]
    """What a policy has."""
    write: Callable[[Any, Any], None]
    """Gives it another value."""
    is_initial: bool = False
    """Whether it is about the first weights, which no policy can be asked for afterwards."""


def _adam_eps(policy: Any) -> float | None:
    return policy.optimizer.param_groups[0]["eps"] if isinstance(policy.optimizer, Adam | AdamW) else None


def _set_adam_eps(policy: Any, eps: float) -> None:
    if not isinstance(optimizer := policy.optimizer, Adam | AdamW):
        raise Unfit(f"the optimizer is {type(optimizer).__name__}, and not Adam")
    for settings in (optimizer.defaults, *optimizer.param_groups):
        settings["eps"] = eps
    policy.optimizer_kwargs = {**policy.optimizer_kwargs, "eps": eps}


def _adam_mode(policy: Any) -> str:
    return "tf1" if isinstance(policy.optimizer, AdamTFLike) else "torch"


def _set_adam_mode(policy: Any, mode: str) -> None:
    """The new optimizer has the very groups and state of the old one."""
    if type(old := policy.optimizer) not in (Adam, AdamTFLike):
        raise Unfit(f"the optimizer is {type(old).__name__}, and not Adam")
    if problem := why_not_recordable(old):
        raise Unfit(f"it takes a new optimizer, and {problem}")
    policy.optimizer_class = AdamTFLike if mode == "tf1" else Adam
    with without_dynamo():
        policy.optimizer = new = policy.optimizer_class(old.param_groups)
    new.defaults, new.state = old.defaults, old.state


def _head(name: str, usual_gain: float) -> Shaping:
    def initialise(policy: Any, gain: Any) -> None:
        if not isinstance(head := getattr(policy, name, None), nn.Module):
            raise Unfit(f"{type(policy).__name__} has no {name}")
        for layer in head.modules():
            if gain != "default":
                BasePolicy.init_weights(layer, gain)
            elif isinstance(layer, nn.Linear) and layer.weight.requires_grad:
                layer.reset_parameters()

    return Shaping(lambda policy: usual_gain if getattr(policy, "ortho_init", False) else "default", initialise, True)


def _set_log_std(policy: Any, value: float) -> None:
    if not _boxes(policy):
        return
    if not isinstance(log_std := getattr(policy, "log_std", None), torch.Tensor):
        raise Unfit(f"{type(policy).__name__} has no log_std")
    log_std.detach().fill_(value)
    policy.log_std_init = value
    if getattr(policy, "use_sde", False):
        policy.reset_noise()


def _boxes(policy: Any) -> list[spaces.Box]:
    return [leaf for _, leaf in leaves(policy.action_space) if isinstance(leaf, spaces.Box)]


def stretches_actions(policy: Any) -> bool:
    """Whether "clip_rescale" would give the environment other actions than "clip"."""
    return not _squashes(policy) and any((box.low != -1).any() or (box.high != 1).any() for box in _boxes(policy))


def limits_actions(policy: Any) -> bool:
    """Whether "clip3_rescale" is in force, and has actions to work on."""
    return bool(getattr(policy, "action_limit", None) and _boxes(policy)) and not _squashes(policy)


def _squashes(policy: Any) -> bool:
    """As gSDE may, whose actions are then stretched in any case."""
    return bool((getattr(policy, "dist_kwargs", None) or {}).get("squash_output"))


def _action_bounds(policy: Any) -> str | None:
    if limits_actions(policy):
        return "clip3_rescale"
    if not isinstance(policy.action_space, spaces.Box) and not stretches_actions(policy):
        return None
    return "clip_rescale" if getattr(policy, "scale_actions", False) else "clip"


def _set_action_bounds(policy: Any, bounds: str) -> None:
    limit = _ACTION_LIMIT if bounds == "clip3_rescale" else None
    if isinstance(policy.action_space, spaces.Box) and isinstance(policy, ActorCriticPolicy):
        policy.scale_actions = bounds == "clip_rescale"
        policy._squash_output = policy.scale_actions or _squashes(policy)
    elif bounds == "clip_rescale" and stretches_actions(policy):
        raise Unfit("only canter's ActorCriticPolicy rescales actions, and only those in a single Box")
    elif limit and _boxes(policy) and not isinstance(policy, BasePolicy):
        raise Unfit(f"{type(policy).__name__} does not derive from canter's BasePolicy")
    if _boxes(policy) and limit != getattr(policy, "action_limit", None):
        policy.action_limit = limit


def _set_pixel_divisor(policy: Any, divisor: float) -> None:
    if not isinstance(policy, ActorCriticPolicy):
        raise Unfit(f"{type(policy).__name__} does not derive from canter's ActorCriticPolicy")
    if not (policy.normalize_images and any(is_image_space(leaf) for _, leaf in leaves(policy.observation_space))):
        raise Unfit("only uint8 images are divided, and only with normalize_images=True")
    policy.pixel_divisor = divisor


SHAPING = {
    "policy_head_gain": _head("action_net", 0.01),
    "value_head_gain": _head("value_net", 1.0),
    "log_std_init": Shaping(lambda policy: getattr(policy, "log_std_init", 0.0), _set_log_std, True),
    "adam_eps": Shaping(_adam_eps, _set_adam_eps),
    "adam_eps_mode": Shaping(_adam_mode, _set_adam_mode),
    "action_bounds": Shaping(_action_bounds, _set_action_bounds),
    "pixel_divisor": Shaping(lambda policy: getattr(policy, "pixel_divisor", PIXEL_DIVISOR), _set_pixel_divisor),
}


def shape(policy: Any, name: str, value: Any) -> None:
    """None leaves the policy as it is. So does a value that it has already, which keeps a seed's weights."""
    try:
        if value is not None and value != SHAPING[name].read(policy):
            SHAPING[name].write(policy, value)
    except Unfit as reason:
        raise Unfit(f"{name}={value!r} cannot take effect: {reason}.") from None


def shaping_option(name: str) -> Any:
    """The model's attribute. It keeps what it is given, and gives what is in force."""

    def get(model: Any) -> Any:
        given, policy = vars(model).get(name), vars(model).get("policy")
        if policy is None or (given is not None and SHAPING[name].is_initial):
            return given
        return given if (present := SHAPING[name].read(policy)) is None else present

    def put(model: Any, value: Any) -> None:
        if "policy" in vars(model):
            if not SHAPING[name].is_initial:
                shape(model.policy, name, value)
            elif value in (vars(model).get(name), get(model)):
                return
            else:
                raise AttributeError(f"{name} is about the first weights, so it can be given only to a new model.")
            if value is None:
                return
        vars(model)[name] = value

    return property(get, put)
