"""Between options as plain data and a constructor's arguments. The constructor's annotations say what each may be."""

import collections.abc
import inspect
import math
import re
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from canter.data.replay import DictReplayBuffer, HerReplayBuffer, ReplayBuffer
from canter.data.rollout import DictRolloutBuffer, RolloutBuffer
from canter.envs.normalize import VecNormalize
from canter.experiment.errors import RunError, nearest, shown, suggestion
from canter.experiment.values import as_count, as_number, as_switch
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.ops.optimizers import RMSpropTFLike
from canter.ops.schedules import LinearSchedule
from canter.training.action_noise import ActionNoise, NormalActionNoise, OrnsteinUhlenbeckActionNoise


class _Range(NamedTuple):
    words: str
    holds: collections.abc.Callable[[float], bool]


class NoiseOption(NamedTuple):
    """Action noise, short of the shape of an action."""

    kind: str
    deviation: float

    def build(self, shape: tuple[int, ...]) -> ActionNoise:
        return _NOISES[self.kind](np.zeros(shape), np.full(shape, self.deviation))


_NOISES = {"normal": NormalActionNoise, "ou": OrnsteinUhlenbeckActionNoise}
_FINITE = _Range("a finite number", math.isfinite)
_FRACTION = _Range("a number from 0 to 1", lambda number: 0 <= number <= 1)
_NOT_NEGATIVE = _Range("a number of at least 0", lambda number: 0 <= number < math.inf)
_POSITIVE = _Range("a number above 0", lambda number: number > 0)
_RANGES = {
    **dict.fromkeys(["gamma", "gae_lambda", "tau", "exploration_fraction"], _FRACTION),
    **dict.fromkeys(["exploration_initial_eps", "exploration_final_eps"], _FRACTION),
    **dict.fromkeys(["target_policy_noise", "target_noise_clip"], _NOT_NEGATIVE),
    **dict.fromkeys(["learning_rate", "vf_coef", "rms_prop_eps", "epsilon"], _NOT_NEGATIVE),
    **dict.fromkeys(["clip_range", "clip_range_vf", "max_grad_norm", "target_kl"], _POSITIVE),
    **dict.fromkeys(["clip_obs", "clip_reward", "delta_std"], _POSITIVE),
    "cg_damping": _NOT_NEGATIVE,
    "line_search_shrinking_factor": _FRACTION,
}
_LEAST_COUNTS = {"verbose": 0, "sde_sample_freq": -1, "gradient_steps": -1, "learning_starts": 0}
_LEAST_COUNTS |= {"top_quantiles_to_drop_per_net": 0, "renorm_warmup_steps": 0, "n_critic_updates": 0}
_OTHER_NAMES = {"lr": "learning_rate", "num_envs": "n_envs", "steps": "--steps", "n_timesteps": "--steps"}
_OTHER_NAMES |= {"total_timesteps": "--steps", "epochs": "n_epochs", "discount": "gamma"}
_TORCH_PREFIX = re.compile(r"((torch|th)\.)?((nn|optim)\.)?")
_NOT_ACTIVATIONS = ("GLU", "MultiheadAttention", "Softmax2d", "Threshold")  # these change the width or need arguments


def _hints(cls: type, *left_out: str) -> dict[str, Any]:
    hints = typing.get_type_hints(cls.__init__)  # type: ignore[misc]
    return {name: hints[name] for name in inspect.signature(cls).parameters if name[0] != "_" and name not in left_out}


def _with_defaults(cls: type, hints: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    return {name: given.get(name, parameters[name].default) for name in hints}


def model_arguments(algorithm: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Every argument of `algorithm` but `env` and `seed`: those in `options`, checked and built, or else defaults."""
    aliases, named = algorithm.policy_aliases, options.get("policy")
    policy_class = next(iter(aliases.values())) if named is None else _choose("policy", named, aliases)
    policy = _hints(policy_class, "observation_space", "action_space", "lr_schedule")
    policy.pop("use_sde", None)  # the model passes its own
    hints = _hints(algorithm, "env", "seed")
    hints |= {"policy": Literal[tuple(aliases)] | None, "policy_kwargs": policy}
    for key in options:
        if key not in hints:
            known = {name: name for name in [*hints, "n_envs", "normalize", "atari", "seed"]}
            known |= {name: f"policy_kwargs.{name}" for name in policy} | _OTHER_NAMES
            match = nearest(key, known)
            hint = f"Did you mean {known[match]}?" if match else f"Choose from {', '.join(hints)}, n_envs, normalize."
            raise RunError(f"{algorithm.__name__} has no option {shown(key)}. {hint}")
    given = {key: _convert(key, value, hints[key]) for key, value in options.items()}
    critic, other = ("qf", "vf") if "n_critics" in policy else ("vf", "qf")
    if isinstance(widths := (given.get("policy_kwargs") or {}).get("net_arch"), dict) and other in widths:
        raise RunError(f"policy_kwargs.net_arch has no option {shown(other)}. Did you mean {critic}?")
    return _with_defaults(algorithm, hints, {"policy": None, **given})


def normalize_arguments(normalize: Any, gamma: float) -> dict[str, Any] | None:
    """`VecNormalize`'s arguments, from a switch or a dict of some of them. None if there is to be none."""
    if not isinstance(normalize, dict):
        if normalize is None or not as_switch("normalize", normalize):
            return None
        normalize = {}
    hints = _hints(VecNormalize, "venv", "training")
    return _with_defaults(VecNormalize, hints, {"gamma": gamma, **_convert("normalize", normalize, hints)})


def as_data(argument: Any) -> Any:
    """What to write down so that `model_arguments` builds `argument` again."""
    if isinstance(argument, dict):
        return {key: as_data(value) for key, value in argument.items()}
    if isinstance(argument, LinearSchedule):
        return f"lin_{argument.start}"
    if isinstance(argument, NoiseOption):
        return f"{argument.kind}_{argument.deviation}"
    return argument.__name__ if isinstance(argument, type) else argument


def _convert(key: str, value: Any, hint: Any) -> Any:
    """`hint` is an annotation or, for a dict whose keys are known, a dict of hints."""
    if isinstance(hint, dict):
        return None if value is None else _convert_known_keys(key, value, hint)
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    kinds = {typing.get_origin(one) or one: typing.get_args(one) for one in (hint.__args__ if is_union else [hint])}
    name = key.rpartition(".")[2]
    if Any in kinds or (value is None and types.NoneType in kinds):
        return value
    if name == "net_arch" and isinstance(value, dict):
        return _convert_known_keys(key, value, dict.fromkeys(["pi", "vf", "qf"], list[int]))
    if ActionNoise in kinds:
        return _noise(key, value)
    if tuple in kinds and isinstance(value, list):
        if len(value) != 2:
            raise RunError(f"{key} must be a number of steps, or a pair such as [1,episode], not {shown(value)}.")
        return [as_count(key, value[0], 1), _choose(key, value[1], {unit: unit for unit in ("step", "episode")})]
    if str in kinds and float in kinds and isinstance(value, str) and value.lower().startswith("auto"):
        return value.lower()
    if list in kinds:
        if not isinstance(value, list):
            raise RunError(f"{key} must be a list in brackets, such as [64,64], not {shown(value)}.")
        return [_convert(f"each entry of {key}", item, kinds[list][0]) for item in value]
    if dict in kinds:
        return _as_dict(key, value)
    if bool in kinds:
        return as_switch(key, value)
    if float in kinds:
        return _number_or_schedule(key, value, _RANGES.get(name, _FINITE), collections.abc.Callable in kinds)
    if int in kinds:
        return as_count(key, value, _LEAST_COUNTS.get(name, 1))
    if Literal in kinds:
        return _choose(key, value, {choice: choice for choice in kinds[Literal]})
    if type in kinds:
        bare = _TORCH_PREFIX.sub("", value, count=1) if isinstance(value, str) else value
        return _choose(key, bare, {cls.__name__: cls for cls in _classes(kinds[type][0])})
    if type(value) not in (str, int):
        raise RunError(f"{key} must be text, not {shown(value)}.")
    return str(value)


def _noise(key: str, value: Any) -> NoiseOption:
    kind, _, size = str(value).lower().rpartition("_")
    deviation = as_number(size)
    if kind not in ("", *_NOISES) or deviation is None or not _NOT_NEGATIVE.holds(deviation):
        raise RunError(f"{key} must be a deviation such as 0.1, or ou_0.1 for a random walk, not {shown(value)}.")
    return NoiseOption(kind or "normal", deviation)


def _as_dict(key: str, value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise RunError(f"{key} must be a dict, not {shown(value)}: set one entry as {key}.NAME=VALUE.")
    return value


def _convert_known_keys(key: str, value: Any, hints: Mapping[str, Any]) -> dict[str, Any]:
    for name in _as_dict(key, value):
        if name not in hints:
            raise RunError(f"{key} has no option {shown(name)}. {suggestion(name, hints)}")
    return {name: _convert(f"{key}.{name}", item, hints[name]) for name, item in value.items()}


def _number_or_schedule(key: str, value: Any, allowed: _Range, may_be_scheduled: bool) -> float | LinearSchedule:
    is_linear = may_be_scheduled and isinstance(value, str) and value.lower().startswith("lin_")
    number = as_number(value[4:] if is_linear else value)
    if number is None or not allowed.holds(number) or (is_linear and math.isinf(number)):
        schedule = " (or lin_NUMBER, to fall from there to 0)" if may_be_scheduled and number is None else ""
        raise RunError(f"{key} must be {allowed.words}{schedule}, not {shown(value)}.")
    return LinearSchedule(number, 0.0, 1.0) if is_linear else number


def _choose(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    for name, choice in choices.items():
        if str(value).lower() == name.lower():
            return choice
    raise RunError(f"{key} cannot be {shown(value)}. {suggestion(str(value), choices)}")


def _classes(base: type) -> list[type]:
    """The classes that may be named where a subclass of `base` is expected. Naming one never imports anything."""
    if base is nn.Module:
        names = [name for name in nn.modules.activation.__all__ if name not in _NOT_ACTIVATIONS]
        return [*(getattr(nn, name) for name in names), nn.Identity]
    if base is torch.optim.Optimizer:
        found = [cls for cls in vars(torch.optim).values() if isinstance(cls, type) and issubclass(cls, base)]
        return [*(cls for cls in found if cls is not base), RMSpropTFLike]
    if base is BaseFeaturesExtractor:
        return [FlattenExtractor, NatureCNN, CombinedExtractor]
    if base is ReplayBuffer:
        return [ReplayBuffer, DictReplayBuffer, HerReplayBuffer]
    return [RolloutBuffer, DictRolloutBuffer]
