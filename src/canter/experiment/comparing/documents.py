"""Scores in JSON, or in Python's own dicts and lists, as a table."""

import json
import numbers
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from canter.experiment.comparing.names import (
    is_score,
    is_summary,
    looks_like_method,
    looks_like_task,
    role_of,
    run_stem,
)
from canter.experiment.comparing.scores import note
from canter.experiment.comparing.tables import Row, Table, csv_table, text_of
from canter.experiment.errors import RunError, shown
from canter.experiment.json_keys import RepeatedKeyError, without_repeats

MADE_BY = "canter compare"
"""Marks the JSON that a comparison writes."""
_WRAPPERS = ("scores", "returns", "rewards", "results", "values", "data", "runs", "tasks", "games", "methods")
_ASIDES = ("seeds", "meta", "metadata", "config", "info")
_SHAPES = 'Write {"Pong": [20.1, 19.4]}, or a list of entries such as {"task": "Pong", "run": 0, "score": 20.1}.'


def read_file(path: Path) -> Table | Any:
    """A CSV file's table, or a JSON file's data."""
    text = text_of(path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or re.match(r'\s*(\{|\[\s*[\[{\d"-])', text):
        return _parsed(text, path)
    return csv_table(text, path)


def _parsed(text: str, path: Path) -> Any:
    """Several documents, as in JSON Lines, are a list."""
    decoder, documents, at = json.JSONDecoder(object_pairs_hook=without_repeats, parse_int=str), [], 0
    try:
        while start := re.compile(r"\S").search(text, at):
            document, at = decoder.raw_decode(text, start.start())
            documents.append(document)
    except RepeatedKeyError as error:
        message = f"{path} has the key {shown(error.key)} twice in one object. Keep one, or join their runs."
        raise RunError(message) from None
    except json.JSONDecodeError as error:
        near = text[error.pos : error.pos + 20].partition("\n")[0]
        place = f"at {shown(near)}" if near else "where it ends"
        raise RunError(f"{path}, line {error.lineno}: it is not valid JSON {place} ({error.msg}).") from error
    except RecursionError as error:
        raise RunError(f"{path} is nested too deeply to be scores. {_SHAPES}") from error
    return documents[0] if len(documents) == 1 else documents


def is_list(value: Any) -> bool:
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def as_cell(value: Any) -> str:
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        return repr(float(value))
    return "null" if value is None else shown(value) if _is_nested(value) else str(value).strip()


def as_records(data: Any, name: str) -> Table | None:
    """The table of a list of entries, or of columns under their names. None if `data` is neither."""
    if isinstance(data, Mapping) and any(role_of(str(key)) == "task" for key in data):
        columns = {key: list(each.values()) if isinstance(each, Mapping) else each for key, each in data.items()}
        if all(map(is_list, columns.values())) and len(set(map(len, columns.values()))) == 1:
            data = [dict(zip(columns, values)) for values in zip(*columns.values())]
        else:
            data = [data]
    if not (is_list(data) and len(data) and all(isinstance(entry, Mapping) for entry in data)):
        return None
    entries = [(f"{name}, entry {number}", row) for number, entry in enumerate(data, start=1) for row in _spread(entry)]
    _check_lists(data, name)
    header = list({key: None for _, entry in entries for key in entry})
    rows = [Row(place, [_field(key, entry.get(key, "")) for key in header]) for place, entry in entries]
    return Table(name, list(map(str, header)), rows)


def _check_lists(entries: Iterable[Mapping[Any, Any]], name: str) -> None:
    """A list of scores is one task's runs. If a task has several such lists, each is more likely one run's episodes."""
    seen: dict[tuple[str, ...], int] = {}
    for number, entry in enumerate(entries, start=1):
        if any(is_score(str(key)) and is_list(value) for key, value in entry.items()):
            roles = {key: role_of(str(key)) for key in entry}
            labels = tuple(sorted(f"{key}={entry[key]}" for key, role in roles.items() if role))
            if (first := seen.setdefault(labels, number)) != number:
                raise RunError(
                    f"{name}: entries {first} and {number} both have a list of scores for one task. If those are runs, "
                    "join the lists. If they are episodes, give each run's mean, since episodes are not runs."
                )


def _field(key: Any, value: Any) -> str:
    """A name that is null is missing, and a score that is null is a fault."""
    return "" if value is None and role_of(str(key)) else as_cell(value)


def _spread(entry: Mapping[Any, Any]) -> list[dict[Any, Any]]:
    """An entry whose score is a list is a row for each item. Other lists of that length go with it."""
    count = next((len(value) for key, value in entry.items() if is_score(str(key)) and is_list(value)), None)
    if count is None:
        return [dict(entry)]
    along = {key: list(value) for key, value in entry.items() if is_list(value) and len(value) == count}
    return [{**entry, **{key: values[at] for key, values in along.items()}} for at in range(count)]


def as_table(data: Any, name: str, columns: str | None = None) -> Table:
    """`columns` says whether the only level of names is one of "tasks" or of "methods"."""
    if isinstance(data, Table):
        return data
    if isinstance(data, Mapping) and data.get("made_by") == MADE_BY:
        raise RunError(f"{name} is the result of a comparison. Name the scores that it was made from.")
    data = _unwrapped(data.to_dict("records") if hasattr(data, "columns") else data)  # a data frame
    if (table := as_records(data, name)) is not None:
        return table
    found = list(_leaves(data, (), name))
    depths = {len(keys) for keys, _, _ in found}
    if len(depths) != 1:
        odd = min(found, key=lambda leaf: len(leaf[0]), default=None)
        fault = (
            "has no scores"
            if odd is None
            else f"has {shown(odd[2])} under {shown('/'.join(odd[0]))}, beside deeper entries"
        )
        raise RunError(f"{name} {fault}. {_SHAPES}")
    levels = _levels([keys for keys, _, _ in found], columns)
    rows = [
        Row(f"{name}, at {'/'.join([*keys, run]).rstrip('/')}", [*keys, run, as_cell(value)])
        for keys, run, value in found
    ]
    return Table(name, [*levels, "run", "score"], rows)


def _unwrapped(data: Any) -> Any:
    """What is under a key such as `scores`, if only remarks or summaries are beside it."""
    if not isinstance(data, Mapping):
        return data
    inner = [key for key, value in data.items() if _is_nested(value) and str(key).lower() not in _ASIDES]
    names_task = any(role_of(str(key)) == "task" for key in data if key not in inner)
    return data[inner[0]] if len(inner) == 1 and str(inner[0]).lower() in _WRAPPERS and not names_task else data


def _is_nested(value: Any) -> bool:
    return is_list(value) or isinstance(value, Mapping)


def _as_run(label: Any, entry: Any) -> tuple[str, Any]:
    """An entry such as {"seed": 1, "score": 20.1} is one run's score."""
    scores = [key for key in entry if is_score(str(key))] if isinstance(entry, Mapping) else []
    if len(scores) != 1 or run_stem(str(label)) != "":
        return str(label).strip(), _unwrapped(entry)
    return str(next((entry[key] for key in entry if role_of(str(key)) == "run"), label)), entry[scores[0]]


def _without_asides(data: Mapping[Any, Any], keys: tuple[str, ...], name: str) -> list[tuple[Any, Any]]:
    """Keys such as `seeds` and `steps` are the names of neither tasks nor methods."""
    kept = []
    for key, value in data.items():
        word, place = str(key).lower(), shown("/".join([*keys, str(key)]))
        is_clock = role_of(word) in ("step", "episode") or word == "episodes"
        if len(data) > 1 and is_list(value) and (is_clock or word in _WRAPPERS):
            raise RunError(f"{name} has {place} beside other entries, so it is unclear what its runs are. {_SHAPES}")
        if word in _ASIDES or (is_clock and not _is_nested(value)):
            note(f"In {name}, {place} is passed over.")
        else:
            kept.append((key, value))
    return kept


def _leaves(data: Any, keys: tuple[str, ...], name: str) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """The names above each score, its run, and the score."""
    if not _is_nested(data):
        yield keys, "", data
        return
    if keys and not len(data):
        note(f"{name} has no scores under {shown('/'.join(keys))}.")
    is_mapping = isinstance(data, Mapping)
    items = [_as_run(*item) for item in (_without_asides(data, keys, name) if is_mapping else enumerate(data))]
    are_nested = any(_is_nested(value) for _, value in items)
    runs = [key for key, _ in items if run_stem(key) == ""]
    are_runs = not is_mapping or (runs and all(key in runs or is_summary(key) for key, _ in items))
    if are_runs and not are_nested:
        yield from ((keys, run, value) for run, value in items)
    elif (are_runs and (keys or not is_mapping)) or len(keys) == 2:
        under = f" under {shown('/'.join(keys))}" if keys else ""
        raise RunError(f"{name} has {shown(data)}{under}, in place of one number for each run. {_SHAPES}")
    else:
        for key, value in items:
            yield from _leaves(value, (*keys, key), name)


def _levels(paths: list[tuple[str, ...]], columns: str | None) -> list[str]:
    """What the outer and the inner names are."""
    match [set(level) for level in zip(*paths)]:
        case [names]:
            return ["method" if are_methods(names, columns) else "task"]
        case [outer, inner]:
            if all(run_stem(name) == "" for name in outer):
                return ["seed", "task"]
            is_by_task = any(map(looks_like_task, outer)) or all(map(looks_like_method, inner))
            return ["task", "method"] if is_by_task and not any(map(looks_like_task, inner)) else ["method", "task"]
    return []


def are_methods(names: set[str], columns: str | None) -> bool:
    """Whether names that could be those of tasks or of methods are the latter."""
    if columns in ("tasks", "methods"):
        return columns == "methods"
    return all(map(looks_like_method, names)) and not any(map(looks_like_task, names))
