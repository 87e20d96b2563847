"""Rows from `progress.csv`, as the logger wrote it or as a spreadsheet saved it again."""

import itertools
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from canter.log.reading.rows import STEP_KEYS, LogError, Row, read_text
from canter.log.spreadsheets import DECIMAL_COMMA, DELIMITERS, Cells, split_rows, typed, unquote, uses_decimal_comma

_TITLE_LINES = 20
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_FORMATTED_NUMBER = re.compile(r"[-+\N{MINUS SIGN}(]?\d[\d.,'\s\N{RIGHT SINGLE QUOTATION MARK}]*([eE][-+]?\d+)?[%)-]?")
_RECENT = 20


class _Spelling(NamedTuple):
    decimal_comma: bool
    quotes_numbers: bool
    """The logger quotes only text, so that `"007"` is no number."""


def csv_rows(path: Path) -> list[Row]:
    text = read_text(path)
    start, delimiter = _find_header(text)
    try:
        header, *rows = [*split_rows(text, path, delimiter, start)] or [Cells(1, [], True)]
    except ValueError as error:
        raise LogError(str(error)) from error
    keys = _keys(header, path)
    rows = [row for row in rows if row.cells != header.cells and not _is_comment(row, keys)]
    if rows and not rows[-1].is_ended and _is_cut_short(rows, keys, path):
        rows.pop()
    for row in rows:
        if any(map(unquote, row.cells[len(keys) :])):
            raise LogError(f"{path}, line {row.line}: {len(row.cells)} values under {len(keys)} columns.")
        row.cells.extend([""] * (len(keys) - len(row.cells)))
    spelling = _spelling(header, rows, delimiter)
    columns = {key: _column(key, at, rows, spelling, path) for at, key in enumerate(keys) if key}
    return [
        Row({key: each for key, each in zip(columns, values) if each is not None}) for values in zip(*columns.values())
    ]


def _find_header(text: str) -> tuple[int, str]:
    """Where the first of the lines with the most names begins, and what parts them. A title has fewer."""

    def names(start: int, delimiter: str) -> int:
        try:
            first = next(split_rows(text, Path(), delimiter, start))
        except (ValueError, StopIteration):
            return 0
        cells = [unquote(cell) for cell in first.cells]
        return sum(bool(re.search(r"[^\W\d]", cell)) and isinstance(typed(cell), str) for cell in cells)

    starts = [0, *(match.end() for match in itertools.islice(re.finditer(r"\r\n?|\n", text), _TITLE_LINES))]
    return max(itertools.product(starts, DELIMITERS), key=lambda place: names(*place))


def _keys(header: Cells, path: Path) -> list[str]:
    keys = [unquote(cell) for cell in header.cells]
    folded = [key.lower().replace(" ", "_") for key in keys]
    if STEP_KEYS.isdisjoint(keys) and not STEP_KEYS.isdisjoint(folded):  # the header has been made into titles
        keys = folded
    if twice := next((key for at, key in enumerate(keys) if key and key in keys[:at]), None):
        raise LogError(f"{path}, line {header.line}: two columns are named {twice!r}. Rename or delete one.")
    return keys


def _is_comment(row: Cells, keys: list[str]) -> bool:
    return len(row.cells) < len(keys) and row.cells[0].startswith("# ")


def _is_cut_short(rows: list[Cells], keys: list[str], path: Path) -> bool:
    """The logger ends every line, but an editor may not, and only the length of the last value can tell which it is."""
    *earlier, last = rows
    if len(last.cells) != len(keys):
        return len(last.cells) < len(keys)
    cell = last.cells[-1]
    above = [row.cells[len(keys) - 1] for row in earlier[-_RECENT:] if len(row.cells) >= len(keys)]
    if cell.endswith('"') or (not cell and not all(above)):
        return False
    above = [each for each in above if each]
    counts = [int(each) for each in above if each.isdecimal()]
    is_rising = len(counts) == len(above) > 1 and counts == sorted(set(counts))
    is_short = len(cell) < (len(above[-1]) if is_rising else min(map(len, above), default=0))
    is_short |= isinstance(typed(cell.replace(",", ".")), str) and bool(re.fullmatch(r"[-\d.e+]+", cell))
    outcome = "It looks it, so the row is left out" if is_short else "It is read as it stands"
    warnings.warn(f"{path}, line {last.line} has no line end, so {cell!r} may be cut short. {outcome}.", stacklevel=2)
    return is_short


def _spelling(header: Cells, rows: list[Cells], delimiter: str) -> _Spelling:
    cells = {cell for row in rows for cell in row.cells if cell}
    numbers = [text for text in map(unquote, cells) if _FORMATTED_NUMBER.fullmatch(text)]
    is_all_quoted = all(cell.startswith('"') for cell in (*cells, *header.cells) if cell)
    are_commas_text = delimiter == "," and any("." in number for number in numbers)  # as in the logger's "64,64"
    return _Spelling(uses_decimal_comma(numbers) and not are_commas_text, is_all_quoted)


def _value(cell: str, spelling: _Spelling) -> Any:
    text = unquote(cell)
    if spelling.decimal_comma and DECIMAL_COMMA.fullmatch(text.replace("\N{MINUS SIGN}", "-")):
        return typed(text.replace(",", "."))
    if cell.startswith('"') and not spelling.quotes_numbers:
        return text
    return None if text.lower() in _MISSING else typed(text)


def _column(key: str, at: int, rows: list[Cells], spelling: _Spelling, path: Path) -> list[Any]:
    """Text among numbers is refused unless the logger could have written it, and it does not look like one."""
    values = [_value(row.cells[at], spelling) for row in rows]
    has_numbers = any(isinstance(value, int | float) for value in values)
    doubtful = None
    for row, value in zip(rows, values):
        if key in STEP_KEYS and value is not None:
            is_wrong = isinstance(value, str) or value % 1 != 0
        elif isinstance(value, str):
            is_bare = spelling.quotes_numbers or not row.cells[at].startswith('"')
            looks_it = bool(_FORMATTED_NUMBER.fullmatch(value)) and isinstance(typed(value), str)
            is_wrong = (has_numbers and is_bare) or (looks_it and (has_numbers or is_bare))
            doubtful = doubtful or (value if looks_it else None)
        else:
            continue
        if is_wrong:
            raise LogError(
                f"{path}, line {row.line}: {key} is {unquote(row.cells[at])!r}, which is not a plain "
                f"{'whole ' if key in STEP_KEYS else ''}number. Use a decimal point, and no separator or unit."
            )
    if doubtful:
        advice = "If it is a number, save it with a decimal point and no thousands separator"
        warnings.warn(f"{key} in {path} is read as text, such as {doubtful!r}. {advice}.", stacklevel=2)
    return [value if value is None or key not in STEP_KEYS else int(value) for value in values]
