"""An experiment as versioned JSON, with whatever JSON cannot hold in one of canter's safe files beside it.

Numbers, text, lists and dicts are themselves. Anything else is an object with a tag under "$". A `Part` is its class's
name and its attributes; a value that is kept in the other file leaves a description, by which runs are compared.
"""

import contextlib
import enum
import functools
import inspect
import json
import math
import types
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch.optim import Optimizer

from canter.experiment.builders.parts import Part
from canter.experiment.errors import RunError, described, shown, suggestion
from canter.experiment.json_keys import without_repeats
from canter.nets.policies import BasePolicy
from canter.store.archive import open_archive, save_archive
from canter.store.atomic import write_file
from canter.store.classes import DEFAULT_BASES, class_name, find_class, obstacle_to
from canter.store.errors import ArchiveError
from canter.training.action_noise import ActionNoise
from canter.training.base import BaseAlgorithm
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.resume.settings import as_text, schedule_as_text

FORMAT = 1
DESCRIPTION, OBJECTS = "experiment.json", "experiment-objects.zip"
_KIND, _TAG = "experiment's objects", "$"
_LARGEST_FILE, _DEEPEST = 1 << 22, 32
_BASES = {**OffPolicyAlgorithm._expected_classes, "algorithm": BaseAlgorithm, "policy": BasePolicy}
_BASES |= {"optim_class": Optimizer}
_OBJECT_BASES = {"part": Part, "noise": ActionNoise}
_NOT_GIVEN: Any = object()


@dataclass
class Description:
    """`values` as a JSON `tree`, and the `objects` that it refers to by their dotted places."""

    tree: dict[str, Any] = field(default_factory=dict)
    objects: dict[str, Any] = field(default_factory=dict)
    schedules: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, values: Mapping[str, Any], schedule_names: Collection[str]) -> "Description":
        """A function under one of `schedule_names` is a schedule, and is kept as a table of its values."""
        made = cls()
        made.tree = {name: made._node(value, name, schedule_names, 0) for name, value in values.items()}
        return made

    def _node(self, value: Any, place: str, schedules: Collection[str], depth: int) -> Any:
        def inner(part: Any, key: object) -> Any:
            return self._node(part, f"{place}.{key}", schedules, depth + 1)

        if depth > _DEEPEST:
            raise RunError(f"{place[:80]}... nests more than {_DEEPEST} levels deep, or contains itself.")
        if isinstance(value, np.bool_ | np.integer | np.float64):
            value = value.item()
        kind = type(value)
        if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
            return value
        if kind in (list, tuple):
            items = [inner(item, index) for index, item in enumerate(value)]
            return items if kind is list else {_TAG: "tuple", "items": items}
        if kind is dict and all(type(key) is str and key.isidentifier() for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        for tag, base in _OBJECT_BASES.items():
            if isinstance(value, base):
                attributes = {name: inner(item, name) for name, item in vars(value).items()}
                return {_TAG: tag, "$class": self._named(kind, place), **attributes}
        if isinstance(value, type):
            return {_TAG: "class", "name": self._named(value, place)}
        if isinstance(value, enum.Enum) and kind.__module__.startswith("canter."):
            return {_TAG: "member", "$class": class_name(kind), "name": value.name}
        self.objects[place] = value
        if callable(value) and place.rpartition(".")[2] in schedules:
            self.schedules.add(place)
            return {_TAG: "kept", "what": str(schedule_as_text(value))}
        return {_TAG: "kept", "what": fingerprint(value)}

    def _named(self, cls: type, place: str) -> str:
        """The other file has a copy of a user's class, for a process that lacks it and trusts the folder."""
        if not (name := class_name(cls)).startswith(("canter.", "torch.nn:", "torch.optim:")):
            self.objects[place] = cls
        return name

    def write(self, folder: Path, facts: Mapping[str, Any]) -> None:
        """The JSON goes last, so that a folder which has it has everything."""
        if self.objects:
            try:
                save_archive(folder / OBJECTS, _KIND, self.objects, schedules=self.schedules)
            except TypeError as error:
                problem = str(error).partition(". Nothing was written")[0]
                raise RunError(f"{problem}. An experiment's parts should hold only their configuration.") from error
        write_json(folder / DESCRIPTION, {**facts, "experiment": self.tree})


def fingerprint(value: Any, depth: int = 0) -> str:
    """Text that is the same in every process. That of a function changes with its code and what it has closed over."""
    if isinstance(value, functools.partial) and depth < 4:
        parts = [value.func, *value.args, *value.keywords.values()]
        return f"partial({', '.join(fingerprint(part, depth + 1) for part in parts)}; {', '.join(value.keywords)})"
    if isinstance(value, dict | set | frozenset) and depth < 4:
        items = value.items() if isinstance(value, dict) else [(item,) for item in value]
        return str(sorted(": ".join(fingerprint(part, depth + 1) for part in item) for item in items))
    if not isinstance(value, types.FunctionType) or depth >= 4:
        return as_text(value)
    code = value.__code__
    held = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            held.append(cell.cell_contents)
    held += [value.__globals__.get(name) for name in code.co_names]
    settings = [part for part in (*code.co_consts, *held) if isinstance(part, _SETTINGS)]
    text = repr([code.co_code, code.co_names, *(fingerprint(part, depth + 1) for part in settings)])
    return f"the function {value.__name__}, with checksum {zlib.crc32(text.encode()):08x}"


_SETTINGS = (bool, int, float, str, tuple, np.number, type)
"""Lists and other objects that a function can see are as likely to be where it keeps its notes."""


def write_json(path: Path, values: Mapping[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_file(path, json.dumps({"format": FORMAT, **values}, indent=1).encode() + b"\n")


def read_json(path: Path, key: str) -> Any:
    """What a file of `write_json` has under `key`."""
    try:
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError("it is far too large")
        document = json.loads(path.read_bytes(), object_pairs_hook=without_repeats)  # which knows BOMs and UTF-16
        if not isinstance(document, dict) or type(version := document.get("format")) is not int:
            raise ValueError("it has no format number, so it is damaged or is not canter's")
        if version > FORMAT:
            raise ValueError(f"it has format {version}, and this canter reads up to {FORMAT}. Upgrade canter")
        if not isinstance(document.get(key), dict):
            raise ValueError(f"it has no {key}")
    except (OSError, ValueError, RecursionError) as error:
        raise RunError(f"Cannot read {path}: {described(error)}.") from error
    return document[key]


def flattened(node: Any, place: str = "", depth: int = 0) -> Iterator[tuple[str, str]]:
    """Each setting in a tree as text, by its dotted place."""
    if not isinstance(node, dict) or node.get(_TAG) not in (None, *_OBJECT_BASES) or depth > _DEEPEST:
        yield place, as_text(plain(node))
        return
    for key, child in node.items():
        if key != _TAG:
            name = place if key == "$class" else f"{place}.{key}" if place else key
            yield from flattened(child, name, depth + 1)


def plain(node: Any, depth: int = 0) -> Any:
    """A tree without its tags, to be read and not to be loaded."""
    if not isinstance(node, list | dict) or depth > _DEEPEST:
        return node
    if isinstance(node, list):
        return [plain(item, depth + 1) for item in node]
    if node.get(_TAG) in (None, *_OBJECT_BASES):
        return {key.lstrip("$"): plain(child, depth + 1) for key, child in node.items() if key != _TAG}
    return plain(node.get("items", node.get("name", node.get("what"))), depth + 1)


@dataclass
class Reader:
    """Makes the values of a folder's description again. Unless it is trusted, nothing is called or imported."""

    folder: Path
    trust: bool
    custom_objects: Mapping[str, Any]

    def read(self) -> dict[str, Any]:
        tree = read_json(self.folder / DESCRIPTION, "experiment")
        try:
            return {name: self._value(node, name, 0) for name, node in tree.items()}
        except ArchiveError:
            raise
        except (RunError, OSError, LookupError, TypeError, AttributeError) as error:
            problem = described(error) if isinstance(error, RunError | OSError) else f"it is damaged ({error!r})"
            raise RunError(f"Cannot read {self.folder / DESCRIPTION}: {problem}.") from error

    def _value(self, node: Any, place: str, depth: int) -> Any:
        def inner(child: Any, key: object) -> Any:
            return self._value(child, f"{place}.{key}", depth + 1)

        if depth > _DEEPEST:
            raise RunError(f"it nests more than {_DEEPEST} levels deep")
        tag = node.get(_TAG) if isinstance(node, dict) else None
        names = [place, place.rpartition(".")[2]] if tag else [place]
        given = next((self.custom_objects[name] for name in names if name in self.custom_objects), _NOT_GIVEN)
        if given is not _NOT_GIVEN and not (tag in _OBJECT_BASES and isinstance(given, type)):
            return given
        if isinstance(node, list):
            return [inner(item, index) for index, item in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if tag is None:
            return {key: inner(child, key) for key, child in node.items()}
        if tag in _OBJECT_BASES:
            cls = self._class(node["$class"], place, _OBJECT_BASES[tag]) if given is _NOT_GIVEN else given
            return _filled(cls, {key: inner(child, key) for key, child in node.items() if key[0] != _TAG}, place)
        if tag == "tuple":
            return tuple(inner(item, index) for index, item in enumerate(node["items"]))
        if tag == "class":
            return self._class(node["name"], place, _BASES.get(place.rpartition(".")[2]))
        if tag == "member":
            return self._class(node["$class"], place, enum.Enum).__members__[node["name"]]
        if tag == "kept":
            return self._kept(place, None)
        raise RunError(f"{place} is a {shown(tag)}, which only a newer canter can read")

    def _class(self, name: str, place: str, base: type | None) -> Any:
        cls = find_class(name, None, (base,) if base else DEFAULT_BASES)
        if (cls and self.trust) or not (obstacle := obstacle_to(cls, base)):
            return cls
        if name.startswith("canter.") or not (self.folder / OBJECTS).exists():
            raise RunError(f"{place} is the class {name}, {obstacle}")
        return self._kept(place, base)

    def _kept(self, place: str, base: type | None) -> Any:
        with open_archive(self.folder / OBJECTS, _KIND, trust=self.trust) as archive:
            return archive.read(place, None, {place: base} if base else _BASES)


def _filled(cls: type, attributes: dict[str, Any], place: str) -> Any:
    """An instance with these attributes, for which no constructor has run."""
    made: Any = object.__new__(cls)
    if is_dataclass(cls) and cls.__module__.startswith("canter."):
        known = [one.name for one in fields(cls)]
        if unknown := [name for name in attributes if name not in known]:
            raise RunError(f"{place} has no setting {shown(unknown[0])}. {suggestion(unknown[0], known)}")
        attributes = vars(cls()) | attributes  # a setting that is newer than the file has its default
    for name in attributes:
        if inspect.isroutine(inspect.getattr_static(cls, name, None)):
            raise RunError(f"{place} replaces the method {shown(name)}")
    vars(made).update(attributes)
    return made
