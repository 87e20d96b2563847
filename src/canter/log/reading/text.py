"""Rows from `progress.json` and from the tables of `log.txt`."""

import json
import re
from pathlib import Path
from typing import Any

from canter.log.reading.rows import STEP_KEYS, LogError, Row, read_text
from canter.log.spreadsheets import typed

_RULE = re.compile(r"-{7,}")
_INDENT = "   "


def json_objects(path: Path) -> list[dict[str, Any]]:
    """One from each line, less a last that is half written."""
    lines, rows = re.split(r"\r\n?|\n", read_text(path)), []
    for number, line in enumerate(lines, start=1):
        try:
            row = json.loads(line) if line.strip() else {}
        except (ValueError, RecursionError):
            row = {} if number == len(lines) and line.startswith("{") else None
        if not isinstance(row, dict):
            raise LogError(f"{path}, line {number}: expected one JSON object a line")
        if wrong := [key for key in STEP_KEYS & row.keys() if not isinstance(row[key], int | float | None)]:
            raise LogError(f"{path}, line {number}: {wrong[0]} must be a number, not {row[wrong[0]]!r:.40}.")
        if row:
            rows.append(row)
    return rows


def json_rows(path: Path) -> list[Row]:
    return [Row({key: value for key, value in each.items() if value is not None}) for each in json_objects(path)]


def table_rows(path: Path) -> list[Row]:
    """Messages are passed over, and so is a table that lacks its last line. Floats have only three digits here."""
    rows, rule, body = [], "", []
    for line in map(str.rstrip, read_text(path).split("\n")):
        if rule and len(line) == len(rule) and line.startswith("| ") and line.endswith(" |"):
            body.append(line[2:-2])
            continue
        closes = bool(body) and line == rule
        if closes and (row := _table(body)):
            rows.append(row)
        rule, body = line if not closes and _RULE.fullmatch(line) else "", []
    return rows


def _table(lines: list[str]) -> Row | None:
    """The columns part where every line has a bar, since a key or a value may have one too."""
    bars = (at for at in range(len(lines[0])) if all(line.startswith(" | ", at) for line in lines))
    if (at := next(bars, None)) is None:
        return None
    values, group = {}, ""
    for line in lines:
        label, text = line[:at].rstrip(), line[at + 3 :].strip()
        if label.startswith(_INDENT):
            values[group + label[len(_INDENT) :]] = typed(text)
        elif not text and label.endswith(("/", "...")):
            group = label.removesuffix("/") + "/"
        else:
            values[label] = typed(text)
    return Row({key: value for key, value in values.items() if value != "None"})
