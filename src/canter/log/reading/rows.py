"""What every format is read into: a row for each dump."""

import codecs
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

MODEL_STEP = "time/total_timesteps"
COUNTERS = {"train": "train/env_step", "test": "test/env_step", "update": "update/gradient_step", "info": "info/epoch"}
"""The key under which a trainer writes the step of each of its scopes."""
SAVED = ("save/epoch", "save/env_step", "save/gradient_step")
"""Where a trainer stood at a checkpoint. Each is a row of its own, since TensorBoard keeps only steps exact."""
RESUMED = "resume/epoch"
"""A trainer has gone back to its last checkpoint."""
STEP_KEYS = frozenset([MODEL_STEP, *COUNTERS.values(), *SAVED, RESUMED])


class LogError(ValueError):
    """There is no log at a path, or it cannot be read without guessing."""


class Row(NamedTuple):
    values: dict[str, Any]
    step: int | None = None
    """The one given to `dump`, in a format that keeps it."""


def read_text(path: Path) -> str:
    """Less a last character that is half written."""
    data = path.read_bytes()
    try:
        return codecs.getincrementaldecoder(json.detect_encoding(data))().decode(data)
    except UnicodeDecodeError as error:
        raise LogError(f"{path} is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from error


def scope_of(key: str) -> str:
    """What precedes the first `/`, or nothing."""
    scope, slash, _ = key.partition("/")
    return scope if slash else ""


def by_scope(rows: Iterable[Row]) -> Iterator[tuple[str, Row]]:
    """Each row's part in each scope, with its step wherever that can be told."""
    for values, step in rows:
        parts: dict[str, dict[str, Any]] = {}
        for key, value in values.items():
            parts.setdefault(scope_of(key), {})[key] = value
        for scope, part in parts.items():
            found = values.get(COUNTERS.get(scope, MODEL_STEP), values.get(MODEL_STEP)) if step is None else step
            yield scope, Row(part, found)


def standing(rows: Iterable[Row]) -> list[tuple[str, Row]]:
    """`by_scope`, less what a trainer logged past a checkpoint that it then went back to."""
    kept: list[tuple[str, Row]] = []
    for scope, row in by_scope(rows):
        if RESUMED in row.values:
            kept = back_to_last_save(kept)[0]
        else:
            kept.append((scope, row))
    return kept


def back_to_last_save(rows: list[tuple[str, Row]]) -> tuple[list[tuple[str, Row]], tuple[int, int, int]]:
    """The rows that a trainer will not log again, and the epoch, step and gradient step that it goes on from."""
    end = next((at + 1 for at in reversed(range(len(rows))) if SAVED[-1] in rows[at][1].values), 0)
    saved = {key: row.values[key] for _, row in rows[:end] for key in SAVED if key in row.values}
    epoch, env_step, gradient_step = (int(saved.get(key, 0)) for key in SAVED)
    limits = {"train": env_step, "test": env_step, "update": gradient_step, "info": epoch}

    def stands(scope: str, row: Row) -> bool:
        if scope in COUNTERS and COUNTERS[scope] in row.values:
            return bool(end) and row.values[COUNTERS[scope]] <= limits[scope]
        return row.values.keys().isdisjoint(SAVED)

    return rows[:end] + [each for each in rows[end:] if stands(*each)], (epoch, env_step, gradient_step)
