"""The callbacks of a run: telling one script's from the next's, and the run's doing from the script's."""

import datetime
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from canter.store.state import ResumeWarning, capture, capture_attributes, restore, restore_attributes
from canter.store.state.kinds import IMMUTABLE
from canter.training.callbacks.resume import resumable_callback

_LONGEST_OPTION, _DEEPEST_OPTION = 64, 3
_COUNTERS = ("n_calls", "num_timesteps")


def _is_callback(value: Any) -> bool:
    return hasattr(type(value), "on_step") and hasattr(type(value), "init_callback")


def _held_callbacks(callback: Any) -> dict[str, list[Any]]:
    held = {name: value if type(value) in (list, tuple) else [value] for name, value in vars(callback).items()}
    return {name: list(each) for name, each in held.items() if name != "parent" and each and _is_callback(each[0])}


def named_callbacks(root: Any) -> dict[str, Any]:
    """Each under its class's name, numbered from the second of a kind. The next script may have more, or fewer."""
    named: dict[str, Any] = {}
    pending = [root]
    while pending:
        if _is_callback(callback := pending.pop()) and all(callback is not other for other in named.values()):
            name = type(callback).__name__
            twins = sum(type(other).__name__ == name for other in named.values())
            named[f"{name} {twins + 1}" if twins else name] = callback
            pending += reversed([child for children in _held_callbacks(callback).values() for child in children])
    return named


def _is_option(value: Any, depth: int = 0) -> bool:
    if type(value) in (list, tuple, dict):
        parts = [*value, *value.values()] if type(value) is dict and len(value) <= _LONGEST_OPTION else value
        is_small = len(value) <= _LONGEST_OPTION and depth < _DEEPEST_OPTION
        return is_small and all(_is_option(part, depth + 1) for part in parts)
    return type(value) in IMMUTABLE or type(value) in (datetime.datetime, datetime.timedelta)


def _options(callback: Any) -> dict[str, str]:
    return {name: repr(value) for name, value in vars(callback).items() if name not in _COUNTERS and _is_option(value)}


class Callbacks:
    """An attribute that the run has not changed since training started is the script's to choose: the time at which
    this job began, say, or a limit. It is not put back.

    :param is_retry: whether these very objects may have been through a part of this call already.
    """

    def __init__(self, root: Any, folder: Path, is_retry: bool) -> None:
        self.named, self.folder = named_callbacks(root), folder
        self._fresh = {name for name, each in self.named.items() if not (is_retry and vars(each).get("n_calls"))}
        self._at_start: dict[str, dict[str, str]] = {}
        self._too_large: set[str] = set()

    def note_start(self) -> None:
        self._at_start = {name: _options(self.named[name]) for name in self._fresh}

    def take(self, apart: list[Any], landmarks: Mapping[str, Any], has_files: bool) -> dict[str, Any]:
        """Without `has_files`, only attributes: a past call must not take back what an evaluation wrote later."""
        states: dict[str, Any] = dict.fromkeys(self._too_large)
        for name, callback in self.named.items():
            if name in self._too_large:
                continue
            now, others = _options(callback), _beside(callback, apart)
            unchanged = [key for key, text in self._at_start.get(name, {}).items() if now.get(key) == text]
            if has_files:
                state = capture(resumable_callback(callback), self.folder, apart=others, landmarks=landmarks)
            else:
                skip = [key for key, value in vars(callback).items() if _is_elsewhere(key, value)]
                state = capture_attributes(callback, self.folder, skip=skip, apart=others, landmarks=landmarks)
            states[name] = {"state": state, "unchanged": {key: type(vars(callback)[key]).__name__ for key in unchanged}}
        return states

    def put(self, states: dict[str, Any], apart: list[Any], landmarks: Mapping[str, Any], has_files: bool) -> None:
        for name, callback in self.named.items():
            if name in states and states[name] is None:
                warnings.warn(f"{name} was too large to save, and starts afresh.", ResumeWarning, stacklevel=2)
            if states.get(name) is None:
                continue
            attributes = vars(callback)
            kept = {key: attributes[key] for key in _held_callbacks(callback)}
            for key, kind in states[name]["unchanged"].items() if name in self._fresh else ():
                if key in attributes and type(attributes[key]).__name__ == kind:
                    kept[key] = attributes[key]
            others = [*_beside(callback, apart), *(value for value in kept.values() if type(value) not in IMMUTABLE)]
            put, target = (restore, resumable_callback(callback)) if has_files else (restore_attributes, callback)
            put(target, states[name]["state"], self.folder, apart=others, landmarks=landmarks)
            attributes.update(kept)

    def drop_largest(self, states: dict[str, Any]) -> bool:
        """For a checkpoint that is past the limits of a file. False if there is none left."""
        sizes = {name: len(repr(state)) for name, state in states.items() if state is not None}
        if not sizes:
            return False
        name = max(sizes, key=sizes.__getitem__)
        states[name] = None
        self._too_large.add(name)
        warnings.warn(
            f"{name} holds too many separate objects for a checkpoint, and is left out from here on. Keep its data in "
            "arrays, or list the attribute in `_not_state`.",
            ResumeWarning,
            stacklevel=2,
        )
        return True


def _is_elsewhere(name: str, value: Any) -> bool:
    return name in ("_file_versions", "model") or hasattr(type(value), "_capture_state")


def _beside(callback: Any, parts: list[Any]) -> list[Any]:
    """The other parts of the run, and the loop's variables, which another library's callbacks do not set apart."""
    variables = [vars(callback)[name] for name in ("locals", "globals") if name in vars(callback)]
    return [part for part in parts if part is not callback] + variables
