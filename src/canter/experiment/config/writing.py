"""Writing a config file."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.experiment.errors import RunError, described
from canter.experiment.settings import PART_KEYS, USUAL_ENV_OPTIONS, Settings
from canter.experiment.values import as_number
from canter.experiment.yaml_files import write_yaml

_OF_THE_MACHINE = ("backend", "device", "verbose")
_NO_DEFAULT = object()


def write_config(path: str | os.PathLike[str], env_id: str, entry: Mapping[str, Any], heading: str) -> None:
    """A file with one entry, of plain data, for `--config`. `heading` becomes a comment."""
    try:
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        write_yaml(Path(path), {env_id.rpartition(":")[2]: dict(entry)}, heading)
    except OSError as error:
        raise RunError(f"Cannot write {path} ({described(error)}).") from error


def entry_of(settings: Settings) -> dict[str, Any]:
    """The entry that gives these settings again, but for the seed and the choice of machine. Defaults are left out."""
    from canter.experiment.config.scripts import REFERENCE

    entry = {key: value for key, value in full_entry_of(settings).items() if key not in _OF_THE_MACHINE}
    if settings.script is not None and repr(REFERENCE)[:-1] in repr(entry):
        raise RunError(
            f"{settings.script['file']} holds classes or functions, which a YAML file cannot. "
            "Put them in a module, and name them in a YAML config file, with --import."
        )
    if "gamma" in entry and isinstance(normalize := entry.get("normalize"), dict) and "gamma" in normalize:
        entry["normalize.gamma"] = normalize.pop("gamma")  # inside, the entry's gamma would take its place
    return entry


def full_entry_of(settings: Settings) -> dict[str, Any]:
    """As `entry_of`, with the choice of machine, and references to a Python config file's objects."""
    from canter.experiment.algorithms import algorithm_class
    from canter.experiment.env_options import NORM_KEYS
    from canter.experiment.environments import is_atari
    from canter.experiment.options import as_data, defaults_of, normalize_arguments
    from canter.ppo.variants import preset

    defaults = as_data(defaults_of(algorithm_class(settings.algorithm))) | USUAL_ENV_OPTIONS
    usual = normalize_arguments(True, _first_discount(settings)) or {}
    defaults |= {f"normalize.{key}": value for key, value in usual.items()} | {"normalize": False}
    if settings.variant:  # under which a default that the user has chosen has to be said
        varied = [*preset(settings.variant, "mujoco"), *USUAL_ENV_OPTIONS, "normalize"]
        varied += [f"normalize.{name}" for names in NORM_KEYS.values() for name in names]
        defaults = {key: value for key, value in defaults.items() if key not in varied}

    def chosen(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
        own = {key: value for key, value in values.items() if prefix + key not in settings.from_variant}
        return {key: value for key, value in own.items() if defaults.get(prefix + key, _NO_DEFAULT) != value}

    entry = {"n_timesteps": settings.steps} | chosen({"n_envs": settings.n_envs, "normalize": bool(settings.normalize)})
    if arguments := chosen(settings.normalize_arguments, "normalize."):
        entry["normalize"] = arguments
    if settings.variant and is_atari(settings.env, settings.env_kwargs):
        entry["atari"] = settings.atari
    for key in ("atari", "env_kwargs", "monitor_kwargs", "frame_stack", "tensor_env", *PART_KEYS):
        if value := getattr(settings, key):
            entry[key] = value
    return copy.deepcopy(entry | chosen(settings.env_options) | chosen(settings.options))


def _first_discount(settings: Settings) -> float | None:
    return as_number(str(settings.options.get("gamma")).removeprefix("lin_").partition("_to_")[0])
