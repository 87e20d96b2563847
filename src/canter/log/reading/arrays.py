"""From a log's rows to arrays."""

import difflib
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.log.reading.finding import read_rows
from canter.log.reading.rows import COUNTERS, SAVED, LogError, Row, standing


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def restore_logged_data(log_path: str | os.PathLike[str], *, format: str | None = None) -> dict[str, Any]:
    """A log as arrays, nested by the `/` in its keys: `data["test"]["returns_stat"]["mean"]`.

    A key's scope is its first part. The arrays of a scope have an entry for each dump that has any of its keys, and
    NaN (None among text) where the dump lacks theirs. A trainer's scopes hold their steps as `env_step`,
    `gradient_step` or `epoch`, and the others as `step`. The episodes of monitor files are the scope `monitor`.

    Args:
        log_path: A log file, a folder of logs, or a run folder.
        format: Which to read, of several in a folder. By default the first that is there of `csv`, `json`,
            `tensorboard`, `wandb`, `mlflow` and `log`, along with any `monitor` files.
    """
    scopes: dict[str, list[Row]] = {}
    for scope, row in standing(read_rows(Path(log_path), format)):
        scopes.setdefault(scope, []).append(row)
    flat = {key: array for scope, rows in scopes.items() for key, array in _columns(scope, rows).items()}
    nested: dict[str, Any] = {}
    for key, array in flat.items():
        _put(nested, key.split("/"), array)
    return nested


def restore_series(log_path: str | os.PathLike[str], key: str, *, format: str | None = None) -> Series:
    """The steps at which `key`, such as `rollout/ep_rew_mean`, was logged, and its values there."""
    return series_in(read_rows(Path(log_path), format, episodes=key.startswith("monitor/")), [key], log_path)[1]


def series_in(rows: Sequence[Row], keys: Sequence[str], place: str | os.PathLike[str]) -> tuple[str, Series]:
    """The first of `keys` that was logged, and its series. `place` is for messages."""
    kept = [row for _, row in standing(rows)]
    known = {key: None for row in kept for key in row.values}
    key = next((key for key in keys if key in known), None)
    if key is None:
        close = difflib.get_close_matches(keys[0], known, 1, 0.8)
        hint = f" Did you mean {close[0]}?" if close else f" It has {', '.join(known)}." if known else ""
        raise LogError(f"{os.fspath(place)} has not logged {' or '.join(keys)}.{hint}")
    found = [row for row in kept if key in row.values]
    steps, values = _array([row.step for row in found]), _array([row.values[key] for row in found])
    if values.dtype == object:
        raise LogError(f"{key} in {os.fspath(place)} is not all numbers.")
    if steps.dtype.kind != "i":
        raise LogError(f"{key} in {os.fspath(place)} has no steps. Record time/total_timesteps along with it.")
    return key, Series(steps, values.astype(float))


def _columns(scope: str, rows: list[Row]) -> dict[str, np.ndarray]:
    keys = {key: None for row in rows for key in row.values}
    if keys.keys() <= set(SAVED):
        return {key: _array([row.values[key] for row in rows if key in row.values]) for key in keys}
    columns = {key: _array([row.values.get(key) for row in rows]) for key in keys}
    is_counted = all(COUNTERS.get(scope) in row.values for row in rows)
    if not is_counted and any(row.step is not None for row in rows):
        columns.setdefault(f"{scope}/step" if scope else "step", _array([row.step for row in rows]))
    return columns


def _array(values: list[Any]) -> np.ndarray:
    kinds = set(map(type, values))
    if kinds <= {int, bool} and all(abs(value) < 2**63 for value in values):
        return np.array(values)
    if kinds <= {int, bool, float, type(None)}:
        return np.array([math.nan if value is None else value for value in values], float)
    return np.fromiter(values, object, len(values))


def _put(nested: dict[str, Any], names: list[str], array: np.ndarray) -> None:
    """Where `a` is both a key and the start of `a/b`, its own array is `["a"][""]`."""
    for name in names[:-1]:
        if not isinstance(inner := nested.setdefault(name, {}), dict):
            nested[name] = {"": inner}
        nested = nested[name]
    if isinstance(inner := nested.get(names[-1]), dict):
        inner[""] = array
    else:
        nested[names[-1]] = array
