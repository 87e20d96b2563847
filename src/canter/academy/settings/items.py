"""Values that know where they were written, so that one can still be pointed at after merging and renaming."""

import dataclasses
import numbers
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from canter.academy.settings.schema import SettingsWarning
from canter.experiment.errors import RunError, folded, shown
from canter.experiment.yaml_files import Document

_DEEPEST = 32
_MOST_WARNINGS = 100

Block = dict[str, "Item"]


@dataclass
class Source:
    """A file or, with no document, a dict or the flags."""

    document: Document | None = None
    _said: set[tuple[tuple[Any, ...], str]] = field(default_factory=set)

    def warn(self, path: tuple[Any, ...], message: str, place: str = "") -> None:
        """Once only, however many behaviors share the value."""
        if (path, message) in self._said or len(self._said) > _MOST_WARNINGS:
            return
        self._said.add((path, message))
        if len(self._said) > _MOST_WARNINGS:
            message = f"there are over {_MOST_WARNINGS} warnings, and those from here on are not shown."
        warnings.warn(f"{place}: {message}" if place else self.placed(path, message), SettingsWarning, stacklevel=3)

    def placed(self, path: tuple[Any, ...], message: str) -> str:
        if self.document is not None:
            return f"{self.document.place(path) if path else self.document.name}: {message}"
        return f"{'.'.join(map(str, path))}: {message}" if len(path) > 1 else message


@dataclass(frozen=True)
class Item:
    """:param value: a scalar, a list of items, or a dict of them by their keys as written."""

    value: Any
    name: str
    source: Source
    path: tuple[Any, ...]
    is_inherited: bool = False

    def error(self, message: str) -> RunError:
        return RunError(self.source.placed(self.path, message))

    def warn(self, message: str) -> None:
        self.source.warn(self.path, message)

    def unused(self, cause: str) -> None:
        """An inherited value is for others too, and so need not be of use here."""
        if not self.is_inherited:
            self.warn(f"{self.name} has no effect: {cause}.")

    def holding(self, value: Any) -> "Item":
        return dataclasses.replace(self, value=value)

    def named(self) -> Block:
        """The entries of a block whose keys are the user's own names. One that was left empty has none."""
        if self.value is None:
            return {}
        if not isinstance(self.value, dict):
            advice = " Put a space after each colon." if isinstance(self.value, str) and ":" in self.value else ""
            advice = " Take away the dashes." if isinstance(self.value, list) else advice
            raise self.error(f"{self.name} must hold `key: value` lines, not {self}.{advice}")
        return dict(self.value)

    def block(self) -> Block:
        """The entries of a block of settings, under the usual spellings of their keys."""
        entries: Block = {}
        for key, item in self.named().items():
            if (twin := entries.get(folded(key))) is not None:
                raise item.error(f"{shown(twin.name)} and {shown(item.name)} are one setting. Keep one.")
            entries[folded(key)] = item
        return entries

    def listed(self) -> list["Item"]:
        if not isinstance(self.value, list):
            raise self.error(f"{self.name} must be a list, as in [1, 2] or with a dash for each entry, not {self}.")
        return self.value

    def __str__(self) -> str:
        if isinstance(self.value, dict | list):
            return "a block of keys" if isinstance(self.value, dict) else "a list"
        return "nothing" if self.value is None else shown(self.value)


def item_of(value: Any, name: str, source: Source, path: tuple[Any, ...] = (), is_inherited: bool = False) -> Item:
    if len(path) > _DEEPEST:
        raise RunError(source.placed(path[:2], f"it is nested over {_DEEPEST} deep."))
    if isinstance(value, Mapping):
        value = {str(key): item_of(each, str(key), source, (*path, key), is_inherited) for key, each in value.items()}
    elif isinstance(value, list | tuple):
        value = [item_of(each, name, source, (*path, index), is_inherited) for index, each in enumerate(value)]
    elif isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, int | float):  # NumPy's
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    return Item(value, name, source, path, is_inherited)


def document_item(document: Document) -> Item:
    """The whole of a file, after a warning for each repeated key."""
    source = Source(document)
    for key, earlier, later in dict.fromkeys(document.repeats):
        source.warn((), f"{key} is given on line {earlier} too. This one counts.", f"{document.name}, line {later}")
    return item_of(document.data, "the file", source)


def merged(under: Item, over: Item) -> Item:
    """Blocks are merged at every depth, and whatever else `over` has replaces what is under it."""
    if not (isinstance(under.value, dict) and isinstance(over.value, dict)):
        is_left_empty = over.value is None and isinstance(under.value, dict)
        return (
            under if is_left_empty and folded(over.name) not in ("memory", "self_play", "behavioral_cloning") else over
        )
    entries = under.block()
    for key, item in over.block().items():
        entries[key] = merged(entries[key], item) if key in entries else item
    return over.holding(entries)
