"""A model as the zip that Stable-Baselines3's `load` opens."""

import base64
import inspect
import io
import json
import math
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from gymnasium import spaces

from canter.foreign.pickler import NotInPeerError, Theirs, check_spaces, dump, is_ours
from canter.store.archive import writing
from canter.store.attributes import recursive_getattr
from canter.store.paths import PathOrFile, path_for_saving
from canter.store.pickled.models import PICKLED, SCHEDULES
from canter.store.system import get_system_info

RELEASE = "2.9.2"
_CONTRIB = ("ARS", "CrossQ", "MaskablePPO", "QRDQN", "RecurrentPPO", "TQC", "TRPO")
_ALGORITHMS = ("A2C", "DDPG", "DQN", "PPO", "SAC", "TD3", *_CONTRIB)
_ONLY_BOX_ACTIONS = ("CrossQ", "DDPG", "SAC", "TD3", "TQC")
_HARMLESS = ("backend", "stats_window_size")
_LEFT_OUT = ("_runtime", "_normalization", "_support_multi_env", "device", "lr_schedule", "exploration_schedule")
_LEFT_OUT += ("_statistics_apart", "_return_moments", "_steps_left_out")  # type: ignore[assignment]
_OF_ACTING = ("action_bounds", "pixel_divisor")


def write_model(model: Any, path: PathOrFile) -> str:
    """Writes atomically, and returns the class whose `load` opens the file, such as "sb3_contrib.TQC".

    The file has no place for `model.normalization`: see `write_statistics`. Raises `NotInPeerError`, having written
    nothing, if the model uses anything that only canter has. A variant of PPO that acts as theirs would, and only
    learns otherwise, is written with a warning.
    """
    algorithm = _algorithm(model)
    check_spaces(model.observation_space, model.action_space)
    departures = model._departures_from_sb3() if algorithm.endswith("PPO") else {}
    of_acting = [f"{name}={value!r}" for name, value in departures.items() if name in _OF_ACTING]
    if lacking := [*_options_they_lack(model, algorithm), *of_acting]:
        raise NotInPeerError(f"Stable-Baselines3's {algorithm} cannot have {', or '.join(lacking)}.")
    text = json.dumps({name: _entry(value) for name, value in _attributes(model, algorithm).items()}, indent=4)
    files = {f"{name}.pth": state for name, state in model.get_parameters().items()}
    variables = model._get_torch_save_params()[1] + ["weights"] * (algorithm == "ARS")  # or it learns from new ones
    files["pytorch_variables.pth"] = {name: recursive_getattr(model, name) for name in variables}

    with writing(path_for_saving(path)) as file, zipfile.ZipFile(file, "w") as members:
        members.writestr("data", text)
        for name, contents in files.items():
            with members.open(name, "w", force_zip64=True) as stream:
                torch.save(contents, stream)
        members.writestr("_stable_baselines3_version", RELEASE)
        members.writestr("system_info.txt", get_system_info(print_info=False)[1])  # says whose bytecode it is
    if departures:
        lost = ", ".join(f"{name}={value!r}" for name, value in departures.items())
        warnings.warn(
            f"Stable-Baselines3's {algorithm} has no {lost}. The model acts the same there, but any further training "
            "goes by that library's rules.",
            stacklevel=2,
        )
    return f"{'sb3_contrib' if algorithm in _CONTRIB else 'stable_baselines3'}.{algorithm}"


def _algorithm(model: Any) -> str:
    name = next(base.__name__ for base in type(model).__mro__ if is_ours(base))
    if name not in _ALGORITHMS:
        raise NotInPeerError(f"Stable-Baselines3 and sb3-contrib have no {name}.")
    if not name.endswith("PPO"):
        return name
    return "RecurrentPPO" if model.policy.is_recurrent else "MaskablePPO" if model.use_masking else name


def _additions(cls: type) -> dict[str, Any]:
    """What canter has added to a constructor is keyword-only. These are the defaults, which do as the peers do."""
    constructors = [vars(base)["__init__"] for base in cls.__mro__ if is_ours(base) and "__init__" in vars(base)]
    return {
        name: parameter.default
        for constructor in reversed(constructors)
        for name, parameter in inspect.signature(constructor).parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and name not in ("squash_output", *_HARMLESS)
    }


def _options_they_lack(model: Any, algorithm: str) -> Iterator[str]:
    attributes = vars(model)
    given = [(attributes, type(model)), (model.policy_kwargs, type(model.policy))]
    if "replay_buffer_kwargs" in attributes:
        given.append((model.replay_buffer_kwargs, type(model.replay_buffer)))
    allowed = {"use_masking"} if algorithm == "MaskablePPO" else set()
    allowed.update(model._later_options)  # which `_departures_from_sb3` speaks for
    if type(attributes.get("replay_buffer")).__name__ == "NStepReplayBuffer":
        allowed |= {"n_steps", "gamma"}
    for name in getattr(model, "_assigned_options", ()):  # these are attributes, and not arguments
        if getattr(model, name) != getattr(type(model), name):
            yield f"{name}={getattr(model, name)!r}"
    for options, cls in given:
        for name, default in _additions(cls).items():
            if name not in allowed and options.get(name, default) != default:
                yield f"{name}={options[name]!r}"

    for name in dict.fromkeys((*model._schedule_names, "ent_coef", "target_entropy")):
        if callable(attributes.get(name)) and name not in (*SCHEDULES, *_LEFT_OUT):
            yield f"a schedule for {name}"
    if "exploration_schedule" in model._as_data(dict(attributes)):
        yield "an exploration_schedule of its own"
    if "max_grad_norm" in attributes and model.max_grad_norm is None and algorithm != "QRDQN":
        yield "max_grad_norm=None"
    if algorithm in _ONLY_BOX_ACTIONS and not isinstance(model.action_space, spaces.Box):
        yield f"actions in {model.action_space}"
    if getattr(model.policy, "is_recurrent", False) and algorithm != "RecurrentPPO":
        yield "a recurrent policy"
    if algorithm == "MaskablePPO" and model.use_sde:
        yield "use_sde=True"
    if "replay_buffer" in attributes:
        yield from _buffer_options_they_lack(model)
    for name, state in model.get_parameters().items():
        if len(state.get("param_groups", ())) > 1:
            yield f"several parameter groups in {name}"
    if (optimizer := getattr(model.policy, "optimizer", None)) and type(optimizer) is not model.policy.optimizer_class:
        yield "an optimizer that is not its policy's optimizer_class"


def _buffer_options_they_lack(model: Any) -> Iterator[str]:
    once, is_dict = model.optimize_memory_usage, isinstance(model.observation_space, spaces.Dict)
    if model.n_steps > 1 and (once or is_dict):
        yield "n_steps with Dict observations or optimize_memory_usage"
    if once and (is_dict or model.replay_buffer_kwargs.get("handle_timeout_termination", True)):
        yield "optimize_memory_usage with Dict observations or with handle_timeout_termination"


def _attributes(model: Any, algorithm: str) -> dict[str, Any]:
    parts, tensors = model._get_torch_save_params()
    left_out = {*model._excluded_save_params(), *_LEFT_OUT, *_additions(type(model))}
    left_out.update(name.partition(".")[0] for name in (*parts, *tensors))
    values = {name: value for name, value in vars(model).items() if name not in left_out}
    noise = getattr(model.action_noise, "base_noise", model.action_noise)  # they copy it for each environment
    values = model._as_data(values) | {"action_noise": noise}
    values["policy_kwargs"] = _without(model.policy_kwargs, _additions(type(model.policy)))
    if "replay_buffer_kwargs" in values:
        unknown = _additions(type(model.replay_buffer)).keys() - {"n_steps", "gamma"}
        values["replay_buffer_kwargs"] = _without(model.replay_buffer_kwargs, dict.fromkeys(unknown))
    if is_ours(values.get("rollout_buffer_class")):
        values["rollout_buffer_class"] = None
    if algorithm == "MaskablePPO" and is_ours(cls := model.policy_class) and "Maskable" not in cls.__name__:
        values["policy_class"] = Theirs(f"Maskable{cls.__name__}")
    return values


def _without(options: Mapping[str, Any], names: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in names}


def _entry(value: Any) -> Any:
    """JSON only for what comes back from it unchanged."""
    if value is None or type(value) in (bool, int, str) or (type(value) is float and math.isfinite(value)):
        return value
    dump(value, pickled := io.BytesIO())
    return {PICKLED: base64.b64encode(pickled.getvalue()).decode()}
