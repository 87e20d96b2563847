"""Python config files. A run keeps the file's text, and a reference in place of each object that is not data."""

import contextlib
import hashlib
import linecache
import sys
import traceback
import types
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np

from canter.experiment.environments import look_in
from canter.experiment.errors import RunError, described, shown

REFERENCE = "python:"
LARGEST_SCRIPT = 1 << 17
_DEEPEST = 16


def module_name(text: str) -> str:
    """The same in every process, so that a saved model finds the file's classes again."""
    return f"config_{hashlib.sha256(text.encode()).hexdigest()[:16]}"


def run_script(file: str, text: str) -> Mapping[Any, Any]:
    """The file's `hyperparams`. It is run once in a process."""
    if (module := sys.modules.get(name := module_name(text))) is None:
        module = sys.modules[name] = types.ModuleType(name)
        module.__file__ = file
        look_in(Path(file).parent, Path.cwd())
        linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file  # the file may have changed
        try:
            exec(compile(text, file, "exec", dont_inherit=True), vars(module))
        except (Exception, SystemExit) as error:
            del sys.modules[name]
            raise RunError(_failure(file, error)) from error
        cloudpickle.register_pickle_by_value(module)  # so that a model file opens away from its run, with trust
    if not isinstance(entries := vars(module).get("hyperparams"), Mapping):
        raise RunError(f"{file} must define hyperparams, a dict with an entry for each environment.")
    return entries


def objects_of(script: Mapping[str, str] | None) -> dict[str, Any]:
    """What the references in a run's settings stand for. The file is run, unless it has been."""
    if script is None:
        return {}
    entries = run_script(script["file"], script["text"])
    if not isinstance(entry := entries.get(script["entry"]) if script["entry"] else entries, Mapping):
        raise RunError(f"{script['file']} has no entry {shown(script['entry'])}.")
    return split(entry)[1]


def _failure(file: str, error: BaseException) -> str:
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    line, cause = lines[-1] if lines else None, described(error)
    if isinstance(error, SyntaxError) and error.filename == file:
        line, cause = error.lineno, error.msg
    is_of_a_peer = isinstance(error, ImportError) and str(error.name).startswith(("stable_baselines3", "sb3_contrib"))
    advice = " Import the same names from canter." if is_of_a_peer else ""
    return f"{file}{f', line {line}' if line else ''}: {type(error).__name__}: {cause}.{advice}"


def split(entry: Mapping[Any, Any]) -> tuple[dict[Any, Any], dict[str, Any]]:
    """An entry as plain data, and the objects that the references in that stand for."""
    objects: dict[str, Any] = {}

    def plain(value: Any, path: tuple[Any, ...]) -> Any:
        if isinstance(value, np.generic):
            with contextlib.suppress(ValueError):
                value = value.item()
        if type(value) in (bool, int, float, str, type(None)):
            return value
        if len(path) < _DEEPEST and type(value) in (list, tuple):
            return type(value)(plain(item, (*path, index)) for index, item in enumerate(value))
        if len(path) < _DEEPEST and isinstance(value, dict) and all(type(key) in (str, int) for key in value):
            return {key: plain(item, (*path, key)) for key, item in value.items()}
        if isinstance(value, dict) and len(value) == 1 and callable(maker := next(iter(value))):  # {Wrapper: arguments}
            return {plain(maker, path): plain(value[maker], (*path, "arguments"))}
        name = value.__name__ if isinstance(value, type | types.FunctionType) else type(value).__name__
        objects[reference := f"{REFERENCE}{'.'.join(map(str, path))}:{name}"] = value
        return reference

    return {key: plain(value, (key,)) for key, value in entry.items()}, objects
