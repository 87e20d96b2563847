"""Writing a config file."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.experiment.errors import RunError, described
from canter.experiment.settings import PART_KEYS, Settings
from canter.experiment.values import as_number
from canter.experiment.yaml_files import write_yaml

_OF_THE_MACHINE = ("backend", "device", "verbose")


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
    from canter.experiment.options import as_data, defaults_of, normalize_arguments

    defaults = as_data(defaults_of(algorithm_class(settings.algorithm)))
    entry: dict[str, Any] = {"n_timesteps": settings.steps, "n_envs": settings.n_envs}
    if settings.normalize:
        usual = normalize_arguments(True, _first_discount(settings)) or {}
        given = settings.normalize if isinstance(settings.normalize, dict) else {}
        entry["normalize"] = {key: value for key, value in given.items() if value != usual.get(key)} or True
    for key in ("atari", "env_kwargs", "monitor_kwargs", "frame_stack", *PART_KEYS):
        if value := getattr(settings, key):
            entry[key] = value
    entry |= {key: value for key, value in settings.options.items() if key not in defaults or value != defaults[key]}
    return copy.deepcopy(entry)


def _first_discount(settings: Settings) -> float | None:
    return as_number(str(settings.options.get("gamma")).removeprefix("lin_"))
