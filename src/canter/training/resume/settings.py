"""What a run was started with, as text by name, so that a run with other settings is told how it differs."""

import contextlib
import functools
import inspect
import os
import re
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from canter.envs.lookup import vec_layers
from canter.store.encode import snapshot_of_schedule
from canter.training.parameters import parts_of
from canter.version import __version__

Settings = dict[str, str]
_PROGRESS = (1.0, 0.9, 0.7, 0.5, 0.3, 0.1, 0.0)
_OF_NO_EFFECT = frozenset({"self", "env", "venv", "policy", "verbose", "tensorboard_log", "device", "backend"})
_NAMED_ALREADY = frozenset({"observation_space", "action_space", "num_envs"})
_SCALARS = (bool, int, float, str, os.PathLike, np.number, type(None))
_DEEPEST = 6
_PLACE = re.compile(r"render_mode|(save|log|video|out|output|monitor)_(path|dir|folder)")


class ResumeError(ValueError):
    """The folder holds a run that this one cannot go on from."""


def options_of(obj: Any) -> dict[str, Any]:
    """The attributes that are named as arguments of its constructors."""
    names: dict[str, None] = {}
    for base in type(obj).__mro__[:-1]:
        with contextlib.suppress(KeyError, TypeError, ValueError):
            names |= dict.fromkeys(inspect.signature(vars(base)["__init__"]).parameters)
    attributes = getattr(obj, "__dict__", {})
    found = {name: key for name in names for key in (f"_{name}", name) if key in attributes}
    return {name: attributes[key] for name, key in found.items() if name not in _OF_NO_EFFECT}


def scalar_options_of(obj: Any) -> dict[str, Any]:
    return {name: value for name, value in options_of(obj).items() if isinstance(value, _SCALARS)}


def settings_of(model: Any, arguments: Mapping[str, Any], is_first_call: bool) -> Settings:
    """Those of a model that is about to `learn` with these arguments, and of its environment."""
    named = {"the algorithm": type(model), "the policy": type(model.policy), **arguments, **options_of(model)}
    for name, default in model._later_options.items():
        if named.get(name, default) == default:
            named.pop(name, None)
    named |= {name: getattr(model, name) for name in ("n_envs", "observation_space", "action_space")}
    for name in model._schedule_names:
        if (value := getattr(model, name, None)) is not None:
            named[name] = schedule_as_text(value)
    if named.get("lr_schedule") == named["learning_rate"]:
        del named["lr_schedule"]
    weights = {name: each for name, each in model.policy.named_parameters() if not torch.nn.parameter.is_lazy(each)}
    named["the set of frozen weights"] = [name for name, each in weights.items() if not each.requires_grad]
    named["the choice of optimizers"] = [
        type(part) for part in parts_of(model).values() if isinstance(part, torch.optim.Optimizer)
    ]
    if not arguments["reset_num_timesteps"]:
        named["the step that it starts from"] = model.num_timesteps
    if is_first_call and model._n_updates:  # new weights may differ in their last bits on another machine
        checksums = [zlib.crc32(each.detach().float().cpu().numpy().tobytes()) for each in weights.values()]
        named["the checksum of the weights that it starts from"] = f"{zlib.crc32(repr(checksums).encode()):08x}"
    if isinstance(getattr(model, "train_freq", None), tuple):
        named["train_freq"] = f"({model.train_freq.frequency}, {model.train_freq.unit.value})"
    if (noise := named.get("action_noise")) is not None:
        named["action_noise"] = getattr(noise, "base_noise", noise)
    named |= dict(_environment(model.env))
    settings = {key: text for name, value in named.items() for key, text in _flat(name, value, 0)}
    shapes = [tuple(each.shape) for each in weights.values()]
    return settings | {"the shapes of the weights": " ".join("x".join(map(str, shape)) for shape in shapes)}


def callback_settings(callbacks: Mapping[str, Any]) -> Settings:
    """The options of the built-in ones, apart from where they write."""
    return {
        f"{key}.{name}": as_text(value)
        for key, callback in callbacks.items()
        if type(callback).__module__.startswith("canter.")
        for name, value in _without_places(scalar_options_of(callback)).items()
    }


def conditions_of(model: Any) -> Settings:
    """What changes the last bits of a result, and nothing more."""
    versions = {"canter": __version__, **{each.__name__: each.__version__ for each in (torch, np, gymnasium)}}
    return {
        "device": model.device.type,
        "backend": "eager" if model.backend == "eager" else "replay",
        "the number of threads": str(torch.get_num_threads()),
        "the CPU's instructions": torch.backends.cpu.get_cpu_capability(),
        **{f"the version of {name}": str(version) for name, version in versions.items()},
    }


def differences(then: Settings, now: Settings, *, in_both: bool = False) -> list[str]:
    names = [name for name in then | now if not in_both or (name in then and name in now)]
    changed = [(name, then.get(name, "not set"), now.get(name, "not set")) for name in names]
    changed = [(name, old, new) for name, old, new in changed if old != new]
    if any(name == "the algorithm" for name, _, _ in changed):  # the rest follows from that
        changed = changed[:1]
    return [f"{name} was {old}, and is now {new}" for name, old, new in changed]


def _environment(env: Any) -> Iterator[tuple[str, Any]]:
    wrappers = vec_layers(env)[:-1]
    yield "the VecEnv wrappers", [type(layer) for layer in wrappers]
    for depth, layer in enumerate(wrappers):
        twin = any(type(outer) is type(layer) for outer in wrappers[:depth])
        for name, value in scalar_options_of(layer).items():
            if name not in _NAMED_ALREADY:
                yield f"{type(layer).__name__}{f' {depth + 1}' if twin else ''}.{name}", value
    try:
        spec = env.get_attr("spec", [0])[0]
    except Exception:  # another library's VecEnv may have no such thing, and says so in its own way
        return
    if spec is not None:
        yield "the environment", spec.id
        yield "max_episode_steps", spec.max_episode_steps
        yield "env_kwargs", _without_places(spec.kwargs)
        yield "the environment's wrappers", [wrapper.name for wrapper in spec.additional_wrappers]
        for depth, wrapper in enumerate(spec.additional_wrappers):
            yield f"wrapper {depth + 1}, {wrapper.name}", _without_places(wrapper.kwargs or {})


def _without_places(options: Mapping[str, Any]) -> dict[str, Any]:
    """Where something writes or draws has no effect on the run, and is often named after the time of day."""
    return {name: value for name, value in options.items() if not _PLACE.search(name)}


def schedule_as_text(option: Any) -> Any:
    if not callable(option):
        return option
    try:
        values = [float(snapshot_of_schedule(option)(progress)) for progress in _PROGRESS]
    except Exception:  # not a function of progress alone
        return "a schedule"
    return values[0] if len(set(values)) == 1 else f"a schedule through {', '.join(f'{v:.6g}' for v in values)}"


def _flat(name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict) and depth < _DEEPEST:
        for key, part in value.items():
            yield from _flat(f"{name}[{key!r}]", part, depth + 1)
    else:
        yield name, as_text(value, depth)


def as_text(value: Any, depth: int = 0) -> str:
    """The same in every process, and the same for 1000 as for 1e3."""
    if isinstance(value, torch.Tensor):
        value = value.numpy(force=True)
    if isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool):
        return str(int(value)) if np.isfinite(float(value)) and value == int(value) else repr(float(value))
    if isinstance(value, np.ndarray) and value.size > 16 and not value.dtype.hasobject:
        return f"an array of shape {value.shape} with checksum {zlib.crc32(value.tobytes()):08x}"
    if isinstance(value, np.ndarray):
        return as_text(value.tolist(), depth)
    if isinstance(value, list | tuple) and depth < _DEEPEST:
        return f"[{', '.join(as_text(item, depth + 1) for item in value)}]"
    if isinstance(value, (*_SCALARS, gymnasium.Space, np.dtype)):
        return re.sub(r" at 0x\w+", "", str(value))
    if isinstance(value, functools.partial) and depth < _DEEPEST:
        return f"partial{as_text([value.func, *value.args, *value.keywords.items()], depth)}"
    if hasattr(value, "__qualname__"):
        return str(value.__name__)
    if hasattr(value, "value") and hasattr(value, "name"):
        return str(value.value)
    options = {} if depth >= _DEEPEST else value if isinstance(value, dict) else _described_by(value)
    return f"{type(value).__name__}({', '.join(f'{key}={as_text(part, depth + 1)}' for key, part in options.items())})"


def _described_by(obj: Any) -> dict[str, Any]:
    if not type(obj).__module__.startswith("canter."):
        return scalar_options_of(obj)
    mean = {"mean": obj._mu} if hasattr(obj, "_mu") else {}  # action noise keeps it under Stable-Baselines3's name
    return mean | {name: value for name, value in options_of(obj).items() if name != "current_stddev"}
