"""The cells of a CSV file, and how spreadsheets spell numbers in them.

The `csv` module of Python 3.10 does not tell a reader which cells were quoted, which is why cells are split here.
"""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

DELIMITERS = ",;\t|"
DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+([eE][-+]?\d+)?")
_THOUSANDS_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d+)?")
_THOUSANDS_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_NUMBERS = {
    mark: re.compile(
        rf"[-+]?(?=\.?[0-9])(?:[0-9]*|[1-9][0-9]{{0,2}}([{other}'\u2019\s])[0-9]{{3}}(?:\1[0-9]{{3}})*)"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_OPEN_QUOTE = r'"[^"]*(?:""[^"]*)*'
_UNFINISHED_CELL = re.compile(rf"{_OPEN_QUOTE}\Z")
# A spreadsheet runs such text as a formula even when it is quoted, unless an apostrophe leads. Text that already
# has apostrophes there gets one more, so that reading can always take one off. A signed number is harmless.
_FORMULA = re.compile(r"'*(?![-+][0-9.]+(?:[eE][-+]?[0-9]+)?\Z)(?:\s*[-+=@]|[\t\r])")


class Cells(NamedTuple):
    line: int
    cells: list[str]
    """Still in their quotes."""
    is_ended: bool


def quote(text: str) -> str:
    guard = "'" if _FORMULA.match(text) else ""
    return '"' + guard + text.replace('"', '""') + '"'


def unquote(cell: str) -> str:
    if not cell.startswith('"'):
        return cell
    text = cell[1:-1].replace('""', '"')
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def split_rows(text: str, path: Path, delimiter: str = ",", at: int = 0) -> Iterator[Cells]:
    """The rows from `at` on that are not empty, less a last one that ends inside quotes. `path` is for messages."""
    cell = re.compile(rf'({_OPEN_QUOTE}"|(?!")[^{delimiter}\r\n]*)([{delimiter}]|\r\n|\n|\r|\Z)')
    row: list[str] = []
    line, start = text.count("\n", 0, at) + 1, at
    while at < len(text) or row:
        match = cell.match(text, at)
        if match is None:
            if _UNFINISHED_CELL.match(text, at):
                return
            line += text.count("\n", start, at)
            raise ValueError(f"{path}, line {line}: expected a comma after the closing quote")
        row.append(match[1].strip())
        at = match.end()
        if match[2] != delimiter:
            if any(row):
                yield Cells(line, row, bool(match[2]))
            row, line, start = [], line + text.count("\n", start, at), at


def uses_decimal_comma(numbers: Sequence[str]) -> bool:
    """Whether commas in these are decimal marks: `1,234` alone could as well be a thousand, and so could `1.234`."""
    certain = any(DECIMAL_COMMA.fullmatch(cell) and not _THOUSANDS_COMMA.fullmatch(cell) for cell in numbers)
    return certain and not any(map(_THOUSANDS_POINT.fullmatch, numbers))


def typed(text: str) -> bool | int | float | str:
    """The switch or number that `text` spells as Python does, or else the text."""
    plain = text.strip().replace("\N{MINUS SIGN}", "-")
    if plain.lower() in ("true", "false"):
        return plain.lower() == "true"
    try:
        return text if "_" in plain else int(plain) if plain.lstrip("-+").isdigit() else float(plain)
    except ValueError:
        return text


def readings(text: str) -> dict[str, float]:
    """What `text` is worth if the decimal mark is `.`, and if it is `,`. Thousands may be grouped.

    A mark with which it is no number is left out: `0,5` has one reading, `12` two that agree, `1,234` two that do not.
    """
    plain, found = text.strip().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-"), {}
    for mark, pattern in _NUMBERS.items():
        if match := pattern.fullmatch(plain):
            found[mark] = float((plain.replace(match[1], "") if match[1] else plain).replace(mark, "."))
    return found
