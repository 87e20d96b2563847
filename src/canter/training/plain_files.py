"""Stable-Baselines3's functions for files of loose values. They write canter's format, and read both without running
code from the file unless it is trusted."""

import base64
import io
import json
import sys
from collections.abc import Mapping
from typing import Any

import cloudpickle
import torch

from canter.data.buffers import BaseBuffer
from canter.data.replay import ReplayBuffer, files
from canter.envs import normalize
from canter.nets.device import get_device
from canter.store.archive import open_archive, read_json, reporting, save_archive
from canter.store.errors import building
from canter.store.limits import Allowance
from canter.store.paths import PathOrFile, path_for_loading, path_for_saving
from canter.store.pickled.archives import read_entry
from canter.store.pickled.models import PICKLED, SCHEDULES
from canter.store.system import format_system_info, get_system_info
from canter.training.action_noise import ActionNoise, noise_as_data, noise_from_data
from canter.training.base import BaseAlgorithm

_OBJECT = "object"
_EXPECTED = {**BaseAlgorithm._expected_classes, "replay_buffer_class": BaseBuffer, "noise_class": ActionNoise}


def is_json_serializable(item: Any) -> bool:
    """Whether `json.dumps` takes it."""
    try:
        json.dumps(item)
    except (TypeError, ValueError):
        return False
    return True


def data_to_json(data: dict[str, Any]) -> str:
    """JSON in the layout of Stable-Baselines3's files: any other value is a pickle in base 64."""

    def entry(value: Any) -> Any:
        if is_json_serializable(value):
            return value
        return {":type:": str(type(value)), PICKLED: base64.b64encode(cloudpickle.dumps(value)).decode()}

    return json.dumps({key: entry(value) for key, value in data.items()}, indent=4)


def json_to_data(
    json_string: str, custom_objects: dict[str, Any] | None = None, *, trust: bool = False
) -> dict[str, Any]:
    """The values that `data_to_json` was given, by the rules for a model's file.

    :param custom_objects: values to use in place of the stored ones.
    :param trust: allow the pickles to run code.
    """
    if not isinstance(custom_objects, Mapping | None):
        raise ValueError(f"custom_objects must be a dict or None, not a {type(custom_objects).__name__}.")
    given, text = custom_objects or {}, json_string.encode()
    with reporting("the JSON given"):
        entries, allowance = read_json(io.BytesIO(text), len(text)), Allowance(len(text))
        options = {"custom_objects": given, "expected": _EXPECTED, "top_keys": entries, "python": sys.version_info[:2]}
        return {
            key: given[key] if key in given else read_entry(key, entry, allowance, trust=trust, **options)
            for key, entry in entries.items()
        }


def save_to_pkl(path: PathOrFile, obj: Any, verbose: int = 0) -> None:
    """Write any value, atomically. A name with no extension gets ".pkl", although the file is not a pickle."""
    target = path_for_saving(path, "pkl")
    if isinstance(obj, ReplayBuffer):
        files.save_buffer(obj, target)
    elif isinstance(obj, normalize.VecNormalize):
        save_archive(target, normalize.KIND, normalize.normalization_as_data(obj))
    else:
        save_archive(target, _OBJECT, {"value": obj})


def load_from_pkl(path: PathOrFile, verbose: int = 0, *, trust: bool = False) -> Any:
    """What `save_to_pkl` wrote, here or in Stable-Baselines3. A VecNormalize comes with no environment.

    :param trust: allow the file to run code, which anything but data, buffers and statistics needs.
    """
    kinds = _OBJECT, files.KIND, normalize.KIND
    with open_archive(path_for_loading(path, "pkl"), *kinds, trust=trust, padded=True) as archive:
        if archive.kind == files.KIND:
            return files.read_buffer(archive, "auto", trust)
        archive.padded = ()
        if archive.kind == _OBJECT:
            return archive.read("value")
        with building(archive.name, "a VecNormalize"):
            wrapper = normalize.detached_normalization({name: archive.read(name) for name in archive.names})
            if left_out := vars(wrapper).get("_left_out"):
                normalize.warn_of_unsaved_scaling(left_out)
    return wrapper


def save_to_zip_file(
    save_path: PathOrFile,
    data: dict[str, Any] | None = None,
    params: dict[str, Any] | None = None,
    pytorch_variables: dict[str, Any] | None = None,
    verbose: int = 0,
) -> None:
    """Write a model's file from its attributes, its state dicts and its single tensors, each by name."""
    values = {name: noise_as_data(value) if name == "action_noise" else value for name, value in (data or {}).items()}
    values |= {":algorithm": [], ":system": get_system_info(print_info=False)[0], ":parameters": params or {}}
    values |= {":variables": pytorch_variables or {}, ":requires_grad": {}, ":optimizers": {}}
    save_archive(path_for_saving(save_path), "model", values, schedules=(*SCHEDULES, "lr_schedule"))


def load_from_zip_file(
    load_path: PathOrFile,
    load_data: bool = True,
    custom_objects: dict[str, Any] | None = None,
    device: torch.device | str = "auto",
    verbose: int = 0,
    print_system_info: bool = False,
    *,
    trust: bool = False,
) -> tuple[dict[str, Any] | None, dict[str, Any], dict[str, Any]]:
    """The attributes, state dicts and single tensors in a model's file, be it Stable-Baselines3's.

    :param load_data: read the attributes. If not, or if there are none, they are None.
    :param device: where the tensors of state dicts and variables go.
    :param trust: as for `load`; so is `custom_objects`.
    """
    device = get_device(device)
    with open_archive(path_for_loading(load_path), "model", trust=trust) as archive, reporting(archive.name):
        if print_system_info:
            print(f"The system that saved the model:\n{format_system_info(archive.read(':system'))}")
        names = [name for name in archive.names if load_data and not name.startswith(":")]
        data = {name: archive.read(name, custom_objects, _EXPECTED) for name in names}
        data = files.with_buffer_read(data, trust)
        if "action_noise" in data:
            data["action_noise"] = noise_from_data(data["action_noise"])
        parameters, variables = (_moved(archive.read(key), device) for key in (":parameters", ":variables"))
    return data or None, parameters, variables


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        value.update({key: _moved(item, device) for key, item in value.items()})
    return value.to(device) if isinstance(value, torch.Tensor) else value
