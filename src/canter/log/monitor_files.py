"""Reads the episode files that `Monitor` and `VecMonitor` write, also after a trip through a spreadsheet."""

from __future__ import annotations

import csv
import io
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from canter.log.optional import require
from canter.log.spreadsheets import DECIMAL_COMMA, DELIMITERS, typed, uses_decimal_comma

if TYPE_CHECKING:
    import pandas

MONITOR_SUFFIX = "monitor.csv"

_CORE = ("r", "l", "t")  # return, length, seconds since `t_start`
_T_START = re.compile(r"""t_start["']*\s*:\s*(-?\d+(?:\.\d+)?(?:[eE][-+]?\d+)?)""")
_ENV_ID = re.compile(r"""env_id["']*\s*:\s*["']*([^"'},;\r\n]+)""")


class LoadMonitorResultsError(Exception):
    """A folder has no monitor files, or one of them cannot be read without guessing."""


class _Row(NamedTuple):
    line: int
    cells: list[str]


class _Episodes(NamedTuple):
    path: str
    t_start: float | None
    columns: list[str]
    rows: list[_Row]


def get_monitor_files(path: str | os.PathLike[str]) -> list[str]:
    """The files directly in the folder `path` whose names end in `monitor.csv`, sorted by name."""
    if not os.path.isdir(path):
        return []
    # Spreadsheets and macOS leave lock and resource files, named after the real one, beside it.
    names = (name for name in os.listdir(path) if name.endswith(MONITOR_SUFFIX) and not name.startswith((".", "~$")))
    return [os.path.join(path, name) for name in sorted(names)]


def load_results(path: str | os.PathLike[str]) -> pandas.DataFrame:
    """Every episode in the monitor files of the folder `path`, in the order in which they ended.

    The columns are `index` (the episode's number in its own file), `r` (return), `l` (length), `t` (seconds
    since the first monitor started) and any that the monitors added.
    """
    pd = require("pandas", "plot", purpose="loading results")
    paths = get_monitor_files(path)
    if not paths:
        raise LoadMonitorResultsError(f"No monitor files: nothing in {os.fspath(path)} is named *{MONITOR_SUFFIX}")
    tables = []
    for file, delay in _on_one_clock(paths):
        tables.append(_to_table(file.columns, file.rows))
        tables[-1]["t"] += delay
    return pd.concat(tables).sort_values("t", kind="stable").reset_index()


def read_episodes(paths: Sequence[str]) -> list[dict[str, Any]]:
    """The episodes in these files as `load_results` orders them, with no need of pandas."""
    episodes: list[dict[str, Any]] = []
    for file, delay in _on_one_clock(paths):
        for row in file.rows:
            episodes.append({name: typed(cell) for name, cell in zip(file.columns, row.cells) if name and cell})
            episodes[-1]["t"] += delay
    return sorted(episodes, key=lambda episode: episode["t"])


def _on_one_clock(paths: Sequence[str]) -> list[tuple[_Episodes, float]]:
    """The files that have episodes, or else the first, each with the seconds by which it began after the earliest."""
    files = [_read_file(name) for name in paths]
    played = [file for file in files if file.rows] or files[:1]
    undated = [file.path for file in played if file.t_start is None]
    if undated and len(played) > 1:
        example = json.dumps({"t_start": 0})
        raise LoadMonitorResultsError(
            f"{undated[0]} has no start time, so its episodes cannot be ordered among those of the other files. "
            f"Restore its first line, which looks like #{example}, or move it to a folder of its own."
        )
    origin = min((file.t_start for file in files if file.t_start is not None), default=0.0)
    return [(file, 0.0 if file.t_start is None else file.t_start - origin) for file in played]


def _read_file(path: str) -> _Episodes:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise LoadMonitorResultsError(f"{path} is not UTF-8 text ({error.reason}); save it as 'CSV UTF-8'.") from error
    lines = text.split("\n")
    header = _find_header(lines)
    if header is None:
        body = [line for line in lines if line.strip() and not line.startswith("#")]
        if body and not (len(body) == 1 and ",".join(_CORE).startswith(body[0])):
            raise LoadMonitorResultsError(f"{path} has no line that names the columns r, l and t.")
        return _Episodes(path, None, list(_CORE), [])  # its monitor has only just started

    at, delimiter, columns = header
    rows = _split_rows(lines, at, delimiter)
    if rows and not text.endswith("\n") and _is_cut_short(rows, columns):
        rows.pop()
    numbers = [cell.strip() for row in rows for name, cell in zip(columns, row.cells) if name in _CORE]
    _clean_numbers(path, columns, rows, decimal_comma=delimiter != "," and uses_decimal_comma(numbers))
    return _Episodes(path, start_time_in("\n".join(lines[:at])), columns, rows)


def start_time_in(heading: str) -> float | None:
    """The `t_start` in a file's first line, which is not parsed as JSON: spreadsheets split and requote it."""
    return float(match[1]) if (match := _T_START.search(heading)) else None


def start_time_of(path: Path) -> float | None:
    return start_time_in(_heading(path))


def _heading(path: Path) -> str:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(4096)


def env_id_of(path: Path) -> str | None:
    """The environment that a monitor file's first line names. A monitor that could not tell wrote None."""
    match = _ENV_ID.search(_heading(path))
    return None if match is None or match[1].strip() in ("None", "null") else match[1].strip()


def _find_header(lines: list[str]) -> tuple[int, str, list[str]] | None:
    """The position, delimiter and names of the first line that names the core columns."""
    for at, line in enumerate(lines):
        for delimiter in DELIMITERS:
            names = [name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
            if not set(_CORE) <= set(names):
                names = [name.lower() if name.lower() in _CORE else name for name in names]
            if set(_CORE) <= set(names):
                while not names[-1]:
                    names.pop()
                return at, delimiter, names
    return None


def _split_rows(lines: list[str], header_at: int, delimiter: str) -> list[_Row]:
    """The rows below the header, less empty ones, comments and repeats of the header."""
    reader = csv.reader((line + "\n" for line in lines[header_at:]), delimiter=delimiter, skipinitialspace=True)
    header = next(reader)
    return [_Row(header_at + reader.line_num, cells) for cells in reader if cells != header and not _is_aside(cells)]


def _is_aside(cells: list[str]) -> bool:
    """Not a row that begins with a spreadsheet's `#N/A`, nor a second start time: those must be reported."""
    filled = [cell for cell in cells if cell.strip()]
    return not filled or (filled[0].startswith("#") and len(filled) < len(_CORE) and "t_start" not in "".join(filled))


def _is_cut_short(rows: list[_Row], columns: list[str]) -> bool:
    """Whether a last row that has no line end was still being written: it lacks cells, or digits of its time."""
    last, at = rows[-1].cells, columns.index("t")
    if len(last) < len(columns) or not last[at].strip():
        return True
    try:
        *earlier, time = (float(row.cells[at]) for row in rows)
    except (ValueError, IndexError):
        return False
    return at == len(columns) - 1 and earlier == sorted(earlier) and time < max(earlier, default=time)


def _clean_numbers(path: str, columns: list[str], rows: list[_Row], *, decimal_comma: bool) -> None:
    """Respell the numbers in `rows` as Python does, in place; raise on the first row that is not an episode."""
    core = {name: columns.index(name) for name in _CORE}
    for line, cells in rows:
        if len(cells) <= max(core.values()) or any(cell.strip() for cell in cells[len(columns) :]):
            raise LoadMonitorResultsError(
                f"{path}, line {line}: {len(cells)} values under {len(columns)} columns. Repair or delete the line."
            )
        cells[:] = (cells + [""] * len(columns))[: len(columns)]
        if decimal_comma:
            cells[:] = [cell.replace(",", ".") if DECIMAL_COMMA.fullmatch(cell.strip()) else cell for cell in cells]
        for name, at in core.items():
            try:
                value = float(cells[at].replace("\N{MINUS SIGN}", "-"))
            except ValueError:
                value = None
            if value is None or (name == "l" and not value.is_integer()):
                raise LoadMonitorResultsError(
                    f"{path}, line {line}: {name} is {cells[at]!r}, which is not a plain "
                    f"{'whole ' if name == 'l' else ''}number. Use a decimal point and no thousands separator."
                )
            cells[at] = str(int(value) if name == "l" else value)


def _to_table(columns: list[str], rows: list[_Row]) -> pandas.DataFrame:
    """Pandas infers the types of the columns that the monitor added. Columns with no name are left out."""
    clean = io.StringIO()
    csv.writer(clean).writerows([columns, *(row.cells for row in rows)])
    clean.seek(0)
    named = [at for at, name in enumerate(columns) if name]
    types = {"r": "float64", "l": "int64", "t": "float64"}
    return require("pandas", "plot").read_csv(clean, usecols=named, dtype=types)
