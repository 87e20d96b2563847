"""Between options as plain data and a constructor's arguments. The constructor's annotations say what each may be."""

import collections.abc
import inspect
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from canter.data.replay import (
    DictReplayBuffer,
    HerReplayBuffer,
    NStepReplayBuffer,
    PrioritizedReplayBuffer,
    ReplayBuffer,
)
from canter.data.rollout import DictRolloutBuffer, RolloutBuffer
from canter.envs.normalize import VecNormalize
from canter.experiment.config.keywords import (
    as_given,
    as_mapping,
    checked_keywords,
    kinds_of,
    signature_of,
    spelled_as_in,
)
from canter.experiment.config.names import Named, Scope, built, choose
from canter.experiment.env_options import ENV_KEYS
from canter.experiment.errors import RunError, at, folded, nearest, shown
from canter.experiment.settings import PART_KEYS, by_usual_keys
from canter.experiment.values import as_count, as_number, as_switch, is_none, number_advice, unpacked
from canter.nets.extractors import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from canter.nets.policies import BasePolicy
from canter.ops.optimizers import RMSpropTFLike
from canter.ops.schedules import LinearSchedule, linear_between, written_ends
from canter.ppo.networks import MLAGENTS_KEYWORDS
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
    **dict.fromkeys(["value_loss_scale", "adam_eps", "norm_init_count", "cg_damping"], _NOT_NEGATIVE),
    "line_search_shrinking_factor": _FRACTION,
}
_LEAST_COUNTS = {"verbose": 0, "sde_sample_freq": -1, "gradient_steps": -1, "learning_starts": 0}
_LEAST_COUNTS |= {"top_quantiles_to_drop_per_net": 0, "renorm_warmup_steps": 0, "n_critic_updates": 0}
_LEAST_COUNTS |= {"advantage_std_ddof": 0}
_OTHER_NAMES = {"lr": "learning_rate", "num_envs": "n_envs", "steps": "--steps", "n_timesteps": "--steps"}
_OTHER_NAMES |= {"total_timesteps": "--steps", "epochs": "n_epochs", "discount": "gamma"}
_OTHER_NAMES |= {"eval_freq": "--eval-every", "n_eval_episodes": "--eval-episodes", "save_freq": "--checkpoint-every"}
_OF_THE_RUN: tuple[str, ...] = (
    "n_envs",
    "normalize",
    "atari",
    "seed",
    "frame_stack",
    "env_kwargs",
    "monitor_kwargs",
    *PART_KEYS,
)
_OF_THE_RUN += ("tensor_env",)
_NOT_ACTIVATIONS = ("GLU", "MultiheadAttention", "Softmax2d", "Threshold")  # these change the width or need arguments


def _hints(cls: type, *left_out: str) -> dict[str, Any]:
    hints = typing.get_type_hints(cls.__init__)  # type: ignore[misc]
    return {name: hints[name] for name in inspect.signature(cls).parameters if name[0] != "_" and name not in left_out}


def _with_defaults(cls: type, hints: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    parameters = inspect.signature(cls).parameters
    return {name: given.get(name, parameters[name].default) for name in hints}


def defaults_of(algorithm: Any) -> dict[str, Any]:
    return _with_defaults(algorithm, _hints(algorithm, "policy", "env", "seed"), {})


def with_none_as_choice(algorithm: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """`--set` reads the word none as None, which to an option with a choice of that name would mean its default."""
    hints = _hints(algorithm)
    named = [key for key in options if "none" in kinds_of(hints.get(key)).get(Literal, ())]
    return dict(options) | {key: "none" for key in named if options[key] is None}


def model_arguments(
    algorithm: Any, options: Mapping[str, Any], scope: Scope | None = None, *, steps_key: str = "--steps"
) -> dict[str, Any]:
    """Every argument of `algorithm` but `env` and `seed`: those in `options`, checked and built, or else defaults.

    What is not canter's or PyTorch's is left as a `Named`, for `built` to unwrap.

    :param steps_key: how the user would give the length of the run.
    """
    scope, options = scope or Scope(), by_usual_keys(dict(options))
    with at("policy"):
        policy = None if is_none(named := options.pop("policy", None)) else _policy(algorithm, named, scope)
    aliases = algorithm.policy_aliases
    stock = aliases[policy] if isinstance(policy, str) else next(iter(aliases.values()))
    policy_hints = _policy_hints(stock, policy, options.get("policy_kwargs"))
    hints = _hints(algorithm, "env", "seed") | {"policy_kwargs": policy_hints}
    if "networks" in hints:
        policy_hints |= _of_mlagents_networks(options.get("policy_kwargs"))
    given = {"policy": policy}
    for key, value in options.items():
        with at(key):
            if key not in hints:
                raise _unknown(algorithm, key, hints, steps_key)
            given[key] = _convert(key, value, hints[key], scope)
    arguments = _with_defaults(algorithm, hints, given)
    critic, other = ("qf", "vf") if "n_critics" in policy_hints else ("vf", "qf")
    if isinstance(widths := (arguments["policy_kwargs"] or {}).get("net_arch"), dict) and other in widths:
        with at("policy_kwargs", "net_arch", other):
            raise RunError(f"policy_kwargs.net_arch has no option {shown(other)}. Did you mean {critic}?")
    _check_inner_keywords(arguments, stock if isinstance(policy, str) else None, scope)
    return arguments


def _unknown(algorithm: Any, key: str, hints: Mapping[str, Any], steps_key: str) -> RunError:
    known = {name: f"policy_kwargs.{name}" for name in hints["policy_kwargs"]}
    known |= {name: steps_key if meant == "--steps" else meant for name, meant in _OTHER_NAMES.items()}
    known |= {name: name for name in ENV_KEYS}
    known |= {name: name for name in [*hints, *_OF_THE_RUN, *["noise_type", "noise_std"] * ("action_noise" in hints)]}
    match = nearest(key, known)
    hint = f"Did you mean {known[match]}?" if match else f"Choose from {', '.join([*hints, *_OF_THE_RUN])}."
    return RunError(f"{algorithm.__name__} has no option {shown(key)}. {hint}")


def _policy(algorithm: Any, name: Any, scope: Scope) -> str | Named:
    aliases = algorithm.policy_aliases
    stock = {alias: alias for alias in aliases}
    if scope.holds(name) or "." in str(name):  # it may be the class's own name, such as ActorCriticPolicy
        stock = {cls.__name__: alias for alias, cls in reversed(aliases.items())} | stock
    return scope.find("policy", name, BasePolicy, stock)


def _policy_hints(stock: type, policy: Any, given: Any) -> dict[str, Any]:
    hints = _hints(stock, "observation_space", "action_space", "lr_schedule", "use_sde")  # the model passes its own
    if not isinstance(policy, Named):
        return hints
    own, is_open = signature_of(policy.value, given=3)
    return dict.fromkeys([*own, *(given if is_open and isinstance(given, dict) else ())], Any) | hints


def _of_mlagents_networks(given: Any) -> dict[str, Any]:
    """The hints for those of their keywords that are `given`. Whether a run has such networks is not known yet."""
    keys = set(map(folded, given)) if isinstance(given, dict) else set()
    return {name: hint for name, hint in MLAGENTS_KEYWORDS.items() if name in keys}


def _check_inner_keywords(arguments: dict[str, Any], policy: type | None, scope: Scope) -> None:
    """Each `X_kwargs` against the class that will get them, where it is known which that is."""
    usual: dict[str, Any] = {"replay_buffer": ReplayBuffer, "rollout_buffer": RolloutBuffer}
    usual["optimizer"] = torch.optim.RMSprop if arguments.get("use_rms_prop") else torch.optim.Adam
    extractor = inspect.signature(policy).parameters.get("features_extractor_class") if policy else None
    usual["features_extractor"] = extractor and extractor.default
    for path, holder in [((), arguments), (("policy_kwargs",), arguments["policy_kwargs"])]:
        for part, default in usual.items():
            if isinstance(holder, dict) and isinstance(values := holder.get(key := f"{part}_kwargs"), dict):
                cls = built(holder.get(f"{part}_class")) or default
                with at(*path, key):
                    signature = signature_of(cls, given=3 if part.endswith("buffer") else 1)
                    holder[key] = checked_keywords(".".join([*path, key]), as_data(values), signature, scope)


def normalize_arguments(normalize: Any, gamma: Any) -> dict[str, Any] | None:
    """`VecNormalize`'s arguments, from a switch or a dict of some of them. None if there is to be none.

    :param gamma: the algorithm's discount, which is used if it is a number.
    """
    with at("normalize"):
        if not isinstance(normalize := unpacked("normalize", normalize), dict):
            if is_none(normalize) or not as_switch("normalize", normalize):
                return None
            normalize = {}
        hints = _hints(VecNormalize, "venv", "training")
        given = _convert("normalize", normalize, hints, Scope())
    return _with_defaults(VecNormalize, hints, {"gamma": gamma} | given if isinstance(gamma, float) else given)


def as_data(argument: Any) -> Any:
    """What to write down so that `model_arguments` builds `argument` again."""
    if isinstance(argument, dict):
        return {key: as_data(value) for key, value in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(map(as_data, argument))
    if isinstance(argument, Named):
        return as_data(argument.data)
    if isinstance(argument, LinearSchedule):
        return f"lin_{argument.start}" + (f"_to_{argument.end}" if argument.end else "")
    if isinstance(argument, NoiseOption):
        return f"{argument.kind}_{argument.deviation}"
    return argument.__name__ if isinstance(argument, type) else argument


def _convert(key: str, value: Any, hint: Any, scope: Scope) -> Any:
    """`hint` is an annotation or, for a dict whose keys are known, a dict of hints."""
    kinds = {} if isinstance(hint, dict) else kinds_of(hint)
    if type in kinds and not (is_none(value) and types.NoneType in kinds):
        base = kinds[type][0]
        return scope.find(key, value, base, {cls.__name__: cls for cls in _classes(base)})
    if scope.holds(value) or Any in kinds:
        return as_given(value, scope)
    if words := [word for word in kinds.get(Literal, ()) if isinstance(value, str) and folded(value) == word]:
        return words[0]
    if is_none(value) and (not kinds or types.NoneType in kinds):
        return None
    if not kinds:
        return _convert_known_keys(key, value, hint, scope)
    if not {list, tuple, dict}.isdisjoint(kinds):
        value = unpacked(key, value)
    if key.endswith(".net_arch"):
        is_wrapped = isinstance(value, list) and len(value) == 1 and isinstance(value[0], dict)  # as before SB3 1.8
        if is_wrapped or isinstance(value, dict):
            parts = dict.fromkeys(["pi", "vf", "qf"], list[int])
            return _convert_known_keys(key, value[0] if is_wrapped else value, parts, scope)
    if tuple in kinds and isinstance(value, list | tuple):
        if len(value) != 2:
            raise RunError(f"{key} must be a number of steps, or a pair such as [1,episode], not {shown(value)}.")
        return [as_count(key, value[0], 1), choose(key, value[1], {unit: unit for unit in ("step", "episode")})]
    if list in kinds:
        if not isinstance(value, list | tuple):
            raise RunError(f"{key} must be a list in brackets, such as [64,64], not {shown(value)}.")
        return [_convert(f"each entry of {key}", item, kinds[list][0], scope) for item in value]
    return as_given(as_mapping(key, value), scope) if dict in kinds else _convert_scalar(key, value, kinds)


def _convert_scalar(key: str, value: Any, kinds: Mapping[Any, Any]) -> Any:
    name = key.rpartition(".")[2]
    if ActionNoise in kinds:
        return _noise(key, value)
    if str in kinds and float in kinds and isinstance(value, str) and value.lower().startswith("auto"):
        return value.lower()
    if bool in kinds:
        return as_switch(key, value)
    if float in kinds:
        allowed = _RANGES.get(name, _FINITE)
        allowed = allowed._replace(words=" or ".join([allowed.words, *map(str, kinds.get(Literal, ()))]))
        return _number_or_schedule(key, value, allowed, collections.abc.Callable in kinds)
    if int in kinds:
        return as_count(key, value, _LEAST_COUNTS.get(name, 1))
    if Literal in kinds:
        return choose(key, value, {str(choice): choice for choice in kinds[Literal]})
    if str not in kinds:
        raise RunError(f"{key} is a Python object, which only a Python config file can give, not {shown(value)}.")
    if type(value) not in (str, int):
        raise RunError(f"{key} must be text, not {shown(value)}.")
    return str(value).lower() if name == "device" else str(value)


def _noise(key: str, value: Any) -> NoiseOption:
    kind, _, size = str(value).lower().rpartition("_")
    deviation = as_number(size)
    if kind not in ("", *_NOISES) or deviation is None or not _NOT_NEGATIVE.holds(deviation):
        raise RunError(f"{key} must be a deviation such as 0.1, or ou_0.1 for a random walk, not {shown(value)}.")
    return NoiseOption(kind or "normal", deviation)


def _convert_known_keys(key: str, value: Any, hints: Mapping[str, Any], scope: Scope) -> dict[str, Any]:
    converted = {}
    for name, item in spelled_as_in(key, as_mapping(key, value), hints).items():
        with at(name):
            converted[name] = _convert(f"{key}.{name}", item, hints[name], scope)
    return converted


def _number_or_schedule(key: str, value: Any, allowed: _Range, may_be_scheduled: bool) -> float | LinearSchedule:
    ends = written_ends(value.strip().lower()) if may_be_scheduled and isinstance(value, str) else []
    if len(ends) == 2:
        start, end = (_number_or_schedule(f"each end of {key}", each, allowed, False) for each in ends)
        if not (isinstance(start, float) and isinstance(end, float) and math.isfinite(start + end)):
            raise RunError(f"each end of {key} must be finite, unlike those of {shown(value)}.")
        return linear_between(start, end)
    number = as_number(ends[0] if ends else value)
    if number is None or not allowed.holds(number) or (ends and math.isinf(number)):
        schedule = " (or lin_NUMBER, to fall from there to 0)" if may_be_scheduled and number is None else ""
        raise RunError(f"{key} must be {allowed.words}{schedule}, not {shown(value)}.{number_advice(value)}")
    return linear_between(number) if ends else number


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
        return [ReplayBuffer, DictReplayBuffer, HerReplayBuffer, NStepReplayBuffer, PrioritizedReplayBuffer]
    return [RolloutBuffer, DictRolloutBuffer]
