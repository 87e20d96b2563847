"""Making a model's replay buffer, of canter's class, a user's or another library's."""

import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.data.memory import bytes_in, fits, warn_unless_it_fits
from canter.data.replay.anatomy import BUILT_IN, Anatomy
from canter.data.replay.buffer import DEFAULT_GAMMA, ReplayBuffer
from canter.data.replay.her import HerReplayBuffer
from canter.data.replay.stacking import find_frame_stacks
from canter.data.replay.variants import DictReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer
from canter.data.replay.windows import WindowReplayBuffer


def make_replay_buffer(
    cls: type | None,
    buffer_size: int,
    observation_space: spaces.Space,
    action_space: spaces.Space,
    *,
    env: Any,
    device: torch.device | str,
    n_envs: int,
    optimize_memory_usage: bool,
    n_steps: int,
    gamma: float,
    prioritized: bool,
    masked: bool,
    kwargs: dict[str, Any],
    memory_size: int = 0,
) -> ReplayBuffer:
    """A buffer of class `cls`, or of the one that suits the options. `kwargs` go to it last, and so overrule them."""
    if memory_size:
        cls, kwargs = cls or WindowReplayBuffer, {"memory_size": memory_size} | kwargs
        if not issubclass(cls, WindowReplayBuffer):
            raise TypeError(f"A policy with memory needs a WindowReplayBuffer, which {cls.__qualname__} is not.")
    elif "sequence_length" in kwargs and cls is None:
        raise ValueError("sequence_length is for a policy with memory, and this one has none.")
    elif cls is None:
        plain = NStepReplayBuffer if n_steps > 1 else PrioritizedReplayBuffer if prioritized else ReplayBuffer
        cls = DictReplayBuffer if isinstance(observation_space, spaces.Dict) else plain
    asked = {"n_steps": n_steps if n_steps != 1 else None, "prioritized": prioritized, "masked": masked}
    required = {name: value for name, value in asked.items() if value is not None and value is not False}
    for name, value in required.items():
        if not _takes(cls, "__init__", name):
            raise _cannot(cls, name, value, f"its __init__ has no `{name}`")
    if masked and not (_takes(cls, "add", "action_masks") and _takes(cls, "add", "next_action_masks")):
        raise _cannot(cls, "masked", True, "its add has no `action_masks` and `next_action_masks`")

    options: dict[str, Any] = {"device": device, "n_envs": n_envs, "optimize_memory_usage": optimize_memory_usage}
    if any(base.__name__ == HerReplayBuffer.__name__ for base in cls.__mro__):
        options["env"] = env
    if _takes(cls, "__init__", "gamma") and not issubclass(cls, ReplayBuffer):
        options["gamma"] = gamma
    may_share_frames = "frame_stack" not in kwargs and _takes(cls, "__init__", "frame_stack")
    if may_share_frames and (stacks := find_frame_stacks(env, observation_space)):
        options["frame_stack"] = stacks
    buffer = cls(buffer_size, observation_space, action_space, **options | required | kwargs)

    for name, value in required.items():
        if name not in kwargs and isinstance(buffer, ReplayBuffer) and getattr(buffer, name) != value:
            raise _cannot(cls, name, value, f"its __init__ does not pass `{name}` on")
    if isinstance(buffer, ReplayBuffer):
        if "gamma" not in kwargs and buffer.gamma == DEFAULT_GAMMA:
            buffer.gamma = gamma  # not passed, since a subclass may pass one of its own along with its **kwargs
        if buffer.n_steps != buffer._n_steps_given and not isinstance(buffer, NStepReplayBuffer):
            buffer._n_steps_is_the_users = True
    if not cls.__module__.startswith("canter."):
        _check_memory(buffer)
    return adopt(buffer)


def _check_memory(buffer: Any) -> None:
    """For the arrays that `ReplayBuffer.__init__` knows nothing of. If its own do not fit, it has said so."""
    anatomy, attributes = Anatomy(buffer), vars(buffer)
    needed = bytes_in([*attributes.values(), *anatomy.arrays.values()])
    own = bytes_in(value for name, value in attributes.items() if name not in BUILT_IN)
    if not isinstance(buffer, ReplayBuffer) or fits(needed - own):
        options = f"Lower buffer_size, or have {type(buffer).__name__} store less"
        warn_unless_it_fits("the replay buffer", needed, options)


def _cannot(cls: type, name: str, value: Any, reason: str) -> TypeError:
    option = "action masks" if name == "masked" else f"{name}={value}"
    return TypeError(
        f"The replay buffer class {cls.__module__}.{cls.__qualname__} cannot honour {option}: {reason}. "
        "Derive it from canter's ReplayBuffer, and have its methods take **kwargs and pass them to super()."
    )


def _takes(cls: type, method: str, name: str) -> bool:
    """Whether a method has this parameter, or has `**kwargs` and overrides one that does."""
    for base in cls.__mro__[:-1]:
        if method in vars(base):
            parameters = inspect.signature(vars(base)[method]).parameters
            if name in parameters:
                return True
            if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
                return False
    return False


def adopt(buffer: Any) -> Any:
    """Gives a buffer that does not derive from `ReplayBuffer` whichever it lacks of the methods that a model calls."""
    for name, method in STAND_INS.items():
        if not hasattr(buffer, name):
            setattr(buffer, name, partial(method, buffer))
    return buffer


def _attach(buffer: Any, runtime: Any, noise: Any) -> None:
    """It goes on using its own generator."""


def _sampler(buffer: Any) -> str:
    return f"{type(buffer).__module__}.{type(buffer).__name__} is not one of canter's replay buffers"


def _can_sample(buffer: Any) -> bool:
    return bool(np.any(buffer.ep_length) if hasattr(buffer, "ep_length") else buffer.size())


def _checked(buffer: Any, batch: Any) -> Any:
    return batch


def _regrouped(buffer: Any, n_envs: int) -> None:
    raise ValueError(f"This {type(buffer).__name__} is for {buffer.n_envs} environments, and cannot serve {n_envs}.")


def _end_episodes(buffer: Any, envs: Sequence[int] | None = None) -> None:
    """For Stable-Baselines3's arrays."""
    if not (hasattr(buffer, "dones") and hasattr(buffer, "timeouts") and buffer.size()):
        return
    row = buffer.pos - 1
    going_on = buffer.dones[row] == 0
    if envs is not None:
        going_on &= np.isin(np.arange(buffer.n_envs), envs)
    buffer.timeouts[row, going_on] = 1
    if hasattr(buffer, "_compute_episode_length"):
        buffer.dones[row, going_on] = 1
        for index in np.flatnonzero(going_on):
            buffer._compute_episode_length(index)


STAND_INS: dict[str, Any] = {
    "attach": _attach,
    "sampler": _sampler,
    "can_sample": _can_sample,
    "checked": _checked,
    "regrouped": _regrouped,
    "end_episodes": _end_episodes,
}
