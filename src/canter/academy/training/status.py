"""`training_status.json`: where a run stood at a save. Nothing in it is trusted."""

import dataclasses
import json
import types
import typing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from canter.academy.records import BrainSpec
from canter.academy.training.names import is_stem
from canter.experiment.errors import RunError
from canter.version import __version__

VERSION = 1
_KEY = "canter"
_LARGEST = 64 << 20
_OPTIONAL = ("merit",)
"""Keys that the first files of this version lack."""


class DamagedSave(RunError):
    """An earlier save may still be whole."""


@dataclass
class Best:
    reward: float
    step: int
    episodes: int
    """How many it is the mean of."""
    lesson_changes: int
    """How many the brain had seen."""
    merit: float | None = None
    """What it is ranked by in self-play, in place of `reward`."""


@dataclass
class BrainStatus:
    """:ivar stem: what its files are called."""

    stem: str
    spec: BrainSpec
    is_watched: bool
    steps: int = 0
    episodes: int = 0
    episodes_in_lesson: int = 0
    lesson_changes: int = 0
    recent: list[float] = field(default_factory=list)
    """The returns of the last episodes."""
    best: Best | None = None
    checkpoints: list[int] = field(default_factory=list)
    """The steps of the numbered checkpoints that are kept."""
    settings: dict[str, Any] = field(default_factory=dict)


@dataclass
class Status:
    """:ivar files: the size and CRC-32 of each file in the save's folder."""

    number: int
    seed: int
    exchanges: int
    seconds: float
    brains: dict[str, BrainStatus]
    curriculum: dict[str, Any]
    settings: dict[str, Any]
    files: dict[str, tuple[int, ...]] = field(default_factory=dict)


def status_bytes(status: Status, outline: dict[str, Any]) -> bytes:
    """:param outline: the top-level keys of ML-Agents' file, for the tools that read it."""
    own = {"version": VERSION, "written_by": __version__, **dataclasses.asdict(status)}
    metadata = outline.get("metadata", {}) | {_KEY: own}
    return json.dumps(outline | {"metadata": metadata}, indent=1).encode()


def read_status(path: Path) -> tuple[Status, dict[str, Any]]:
    """And the outline."""
    try:
        if path.stat().st_size > _LARGEST:
            raise ValueError(f"it is over {_LARGEST >> 20} MB")
        outline = json.loads(path.read_bytes())
        if _KEY not in outline["metadata"] and "mlagents_version" in outline["metadata"]:
            raise RunError(f"{path} is from mlagents-learn, whose checkpoints canter cannot go on from.")
        own = outline["metadata"][_KEY]
        if own["version"] > VERSION:
            raise RunError(
                f"{path} is of version {own['version']}, from a newer canter. This one ({__version__}) reads up to "
                f"version {VERSION}: upgrade it."
            )
        status = _typed(own, Status, "status")
        if not all(is_stem(brain.stem) for brain in status.brains.values()):
            raise ValueError("it names a folder that no brain can have")
    except RunError:
        raise
    except (OSError, ValueError, TypeError, LookupError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise DamagedSave(f"{path} cannot be read ({cause})") from error
    return status, outline


def _typed(value: Any, kind: Any, name: str) -> Any:
    """JSON's `value` as the annotation `kind`."""
    origin, inner = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any or (origin is typing.Literal and value in inner):
        return value
    if origin is types.UnionType:
        return None if value is None else _typed(value, inner[0], name)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(value, dict):
        hints = {key: hint for key, hint in typing.get_type_hints(kind).items() if key in value or key not in _OPTIONAL}
        return kind(**{key: _typed(value[key], hint, key) for key, hint in hints.items()})
    if origin is dict and isinstance(value, dict):
        return {key: _typed(item, inner[1], name) for key, item in value.items()}
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_typed(item, inner[0], name) for item in value)
    if (type(value) is kind and (kind is not int or value >= 0)) or (kind is float and type(value) is int):
        return kind(value)
    raise TypeError(f"{name} has a value of the wrong kind")
