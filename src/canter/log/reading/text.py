"""Rows from `progress.json` and from the tables of `log.txt`."""

import re
from pathlib import Path

from canter.log.json_format import parse_json_lines
from canter.log.reading.rows import LogError, Row, read_text
from canter.log.spreadsheets import typed

_RULE = re.compile(r"-{7,}")
_INDENT = "   "


def json_rows(path: Path) -> list[Row]:
    try:
        objects = parse_json_lines(read_text(path), path)
    except ValueError as error:
        raise LogError(str(error)) from error
    return [Row({key: value for key, value in each.items() if value is not None}) for each in objects]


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
