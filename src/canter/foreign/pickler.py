"""Pickles that name Stable-Baselines3's classes where the values are canter's."""

import copyreg
import enum
import functools
import pkgutil
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle
import numpy as np
from gymnasium import spaces

from canter.envs.structure import leaves
from canter.ops.schedules import ProportionalSchedule, TableSchedule
from canter.store.lost import LostSchedule


class NotInPeerError(ValueError):
    """Something is asked for that Stable-Baselines3 and sb3-contrib do not have."""


def _policies(name: str) -> str:
    return f"{name}Policy CnnPolicy MultiInputPolicy"


def _actor_critics(prefix: str) -> str:
    return f"{prefix}ActorCriticPolicy {prefix}ActorCriticCnnPolicy {prefix}MultiInputActorCriticPolicy"


_COMMON = {
    "policies": f"BaseModel BasePolicy {_actor_critics('')}",
    "torch_layers": "BaseFeaturesExtractor FlattenExtractor NatureCNN CombinedExtractor MlpExtractor create_mlp",
    "buffers": "ReplayBuffer DictReplayBuffer NStepReplayBuffer RolloutBuffer DictRolloutBuffer",
    "noise": "ActionNoise NormalActionNoise OrnsteinUhlenbeckActionNoise VectorizedActionNoise",
    "utils": "ConstantSchedule LinearSchedule FloatSchedule",
    "running_mean_std": "RunningMeanStd",
    "vec_env.vec_normalize": "VecNormalize",
    "sb2_compat.rmsprop_tf_like": "RMSpropTFLike",
}
_BY_MODULE = {f"stable_baselines3.common.{module}": names for module, names in _COMMON.items()} | {
    "stable_baselines3.her.her_replay_buffer": "HerReplayBuffer",
    "stable_baselines3.her.goal_selection_strategy": "GoalSelectionStrategy",
    "sb3_contrib.common.maskable.policies": _actor_critics("Maskable"),
    "sb3_contrib.common.recurrent.policies": _actor_critics("Recurrent"),
}
_HOMES = {name: module for module, names in _BY_MODULE.items() for name in names.split()}
_BY_PACKAGE = {name: ("stable_baselines3", _policies(name.upper())) for name in ("dqn", "sac", "td3")}
_BY_PACKAGE |= {name: ("sb3_contrib", _policies(name.upper())) for name in ("qrdqn", "tqc")}
_BY_PACKAGE |= {"crossq": ("sb3_contrib", "CrossQPolicy"), "ars": ("sb3_contrib", "ARSPolicy ARSLinearPolicy")}


@dataclass(frozen=True)
class Theirs:
    """Is pickled as their class of this name or, given a state, as an object of it."""

    name: str
    state: dict[str, Any] | None = None


def is_ours(value: Any) -> bool:
    """Whether a class or function is part of canter."""
    return str(getattr(value, "__module__", "")).startswith("canter.")


def _path_of(named: Any) -> str:
    name, package = named.__name__, named.__module__.split(".")[1]
    library, names = _BY_PACKAGE.get(package, ("", ""))
    if name in names.split():
        return f"{library}.{package}.policies:{name}"
    if name not in _HOMES:
        raise NotInPeerError(f"Stable-Baselines3 has no {name}.")
    return f"{_HOMES[name]}:{name}"


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Theirs):
            if obj.state is None:
                return pkgutil.resolve_name, (f"{_HOMES[obj.name]}:{obj.name}",)
            return copyreg._reconstructor, (Theirs(obj.name), object, None), obj.state  # type: ignore[attr-defined]
        if isinstance(obj, LostSchedule):
            raise NotInPeerError(f"The model's {obj.option} is not known: its file held {obj.function} only as code.")
        if isinstance(obj, TableSchedule):  # unlike a function's bytecode, this loads in any Python
            return functools.partial(np.interp, xp=obj.progress, fp=obj.values).__reduce__()
        if isinstance(obj, ProportionalSchedule):
            return self.reducer_override(Theirs("LinearSchedule", vars(obj)))
        if is_ours(obj) and hasattr(obj, "__qualname__"):
            return pkgutil.resolve_name, (_path_of(obj),)
        if is_ours(type(obj)) and not isinstance(obj, enum.Enum):
            return copyreg._reconstructor, (type(obj), object, None), vars(obj)  # type: ignore[attr-defined]
        return super().reducer_override(obj)


def dump(value: Any, file: IO[bytes]) -> None:
    _Pickler(file, protocol=5).dump(value)


def check_spaces(observation_space: spaces.Space, action_space: spaces.Space | None = None) -> None:
    """Raises unless Stable-Baselines3 treats these spaces as canter does."""
    parts = observation_space.spaces.values() if isinstance(observation_space, spaces.Dict) else [observation_space]
    for space in [*parts, *([] if action_space is None else [action_space])]:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            raise NotInPeerError(f"Stable-Baselines3 takes only one Dict of observations, and not {space}.")
        if any(np.any(getattr(leaf, "start", 0)) for _, leaf in leaves(space)):
            raise NotInPeerError(f"Stable-Baselines3 takes only spaces that start at 0, and not {space}.")
