"""Which log a path means."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import NamedTuple

from canter.log.monitor_files import LoadMonitorResultsError, read_episodes
from canter.log.reading.dashboards import mlflow_rows, tensorboard_rows, wandb_rows
from canter.log.reading.rows import LogError, Row
from canter.log.reading.sheets import csv_rows
from canter.log.reading.text import json_rows, table_rows

_LOG_FOLDERS = ("logs", "log")


class _Format(NamedTuple):
    read: Callable[[list[Path]], list[Row]]
    in_folder: str
    """A pattern for the names that the logger gives."""
    alone: str
    """And for a file that is asked for by name."""
    below: tuple[str, ...] = ("*",)


def _one_file(read: Callable[[Path], list[Row]]) -> Callable[[list[Path]], list[Row]]:
    def read_only(paths: list[Path]) -> list[Row]:
        if len(paths) > 1:
            raise LogError(f"{paths[0].parent} has the logs {', '.join(path.name for path in paths)}. Name one.")
        return read(paths[0])

    return read_only


def monitor_rows(paths: list[Path]) -> list[Row]:
    try:
        episodes = read_episodes([str(path) for path in paths])
    except LoadMonitorResultsError as error:
        raise LogError(str(error)) from error
    rows, step = [], 0
    for episode in episodes:
        step += episode["l"]
        rows.append(Row({f"monitor/{name}": value for name, value in episode.items()}, step))
    return rows


_FORMATS = {
    "monitor": _Format(monitor_rows, r".*monitor\.csv", r".*monitor.*\.[ct]sv"),
    "csv": _Format(_one_file(csv_rows), r"progress.*\.csv", r".*\.[ct]sv"),
    "json": _Format(_one_file(json_rows), r"progress.*\.json", r".*\.(json|jsonl|ndjson)"),
    "tensorboard": _Format(tensorboard_rows, r".*tfevents.*", r".*tfevents.*"),
    "wandb": _Format(wandb_rows, r".*\.wandb", r".*\.wandb", ("*", "*run-*/*", "wandb/*run-*-*/*")),
    "mlflow": _Format(_one_file(mlflow_rows), "metrics", "", ("metrics", "*/metrics", "*/*/metrics")),
    "log": _Format(_one_file(table_rows), r"log.*\.txt", r".*\.(txt|log|out)"),
}


def read_rows(
    path: Path, format: str | None = None, *, episodes: bool = True, wanted: Collection[str] | None = None
) -> list[Row]:
    """The dumps of the log at `path`, in order, and then with `episodes` those of any monitor files beside it.

    Keys that are not `wanted` may be left out, where that saves time.
    """

    def read(name: str, files: list[Path]) -> list[Row]:
        return tensorboard_rows(files, wanted) if name == "tensorboard" else _FORMATS[name].read(files)

    if format is not None and format not in _FORMATS:
        raise LogError(f"Unknown format {format!r}; the formats that can be read are {', '.join(_FORMATS)}.")
    path = path.expanduser()
    if path.is_file():
        return read(format or _format_of(path), [path])
    if not path.is_dir():
        raise LogError(f"There is no log {path}.")
    found = _logs_in(path, format)
    if not found:
        raise LogError(_why_none(path, format))
    monitors = found.pop("monitor", [])
    rows = next((read(name, files) for name, files in found.items()), [])
    return rows + monitor_rows(monitors) if monitors and (episodes or not found) else rows


def logged_format(file: Path) -> str | None:
    """The format of a file that is named as a logger names them."""
    return next((name for name, kind in _FORMATS.items() if re.fullmatch(kind.in_folder, file.name, re.I)), None)


def has_logs(folder: Path) -> bool:
    return folder.is_dir() and bool(_logs_in(folder, None))


def _format_of(file: Path) -> str:
    if "tfevents" in file.name:
        return "tensorboard"
    for name, each in _FORMATS.items():
        if re.fullmatch(each.alone, file.name, re.IGNORECASE):
            return name
    if file.suffix in (".db", ".sqlite"):
        raise LogError(f"{file} is a database. If it is MLflow's, read it with MlflowClient.get_metric_history.")
    raise LogError(f"The name of {file} does not tell its format. Pass format= one of {', '.join(_FORMATS)}.")


def _logs_in(folder: Path, format: str | None) -> dict[str, list[Path]]:
    for place in (folder, *(folder / name for name in _LOG_FOLDERS)):
        found = {name: files for name in _FORMATS if format in (None, name) and (files := files_of(place, name))}
        if found:
            return found
    return {}


def files_of(folder: Path, name: str) -> list[Path]:
    """The logs of that format in `folder`, less the hidden files that spreadsheets and macOS name after them."""
    kind = _FORMATS[name]
    named = [path for below in kind.below for path in folder.glob(below) if not path.name.startswith((".", "~$"))]
    named = sorted(path for path in named if re.fullmatch(kind.in_folder, path.name, re.IGNORECASE))
    if name == "mlflow":
        return [path.parent for path in named if path.is_dir() and (path.parent / "meta.yaml").is_file()]
    return [path for path in named if path.is_file()]


def _why_none(folder: Path, format: str | None) -> str:
    fault = f"{folder} has no {format + ' ' if format else ''}log"
    if inside := [inner for inner in sorted(folder.iterdir()) if inner.is_dir() and _logs_in(inner, format)]:
        return f"{fault} of its own. Name one of the folders in it, such as {inside[0]}."
    return f"{fault}. MLflow keeps its runs in its own store: name the run's folder under mlruns."
