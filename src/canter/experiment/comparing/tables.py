"""A CSV file as a header and rows of text, and the numbers in its cells."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from canter.experiment.comparing.names import is_summary, looks_like_task, role_of, run_stem
from canter.experiment.comparing.scores import note
from canter.experiment.errors import RunError, described, shown
from canter.experiment.yaml_files import read_text
from canter.log.spreadsheets import DELIMITERS, readings, split_rows, unquote

LARGEST_FILE = 16 << 20
_OTHER_KINDS = (".xlsx", ".xlsm", ".xls", ".ods", ".numbers", ".npy", ".npz", ".pkl", ".parquet", ".zip", ".gz", ".pdf")
_NOT_FINITE = re.compile(r"[-+]?(nan|inf|infinity|\N{INFINITY})|n/?a|null|none|#[a-z/0]+[!?]?|[-\u2013\u2014]", re.I)
_RULE = re.compile(r":?[-=]{3,}:?|:-+:?|-+:")
_UNIT = re.compile(r"-|[(\[]\D*[)\]]|points|pts")
_SAMPLE, _END = 1 << 16, "the end"
_MOST_TITLES = 20


class Row(NamedTuple):
    place: str
    cells: list[str]

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell]


class Table(NamedTuple):
    """Every row has a cell for each column."""

    name: str
    header: list[str]
    rows: list[Row]
    delimiter: str = ","

    def column(self, at: int) -> list[str]:
        """Its cells that are not empty."""
        return [row.cells[at] for row in self.rows if row.cells[at]]


def text_of(path: Path) -> str:
    if path.suffix.lower() in _OTHER_KINDS:
        raise RunError(f"{path} is a {path.suffix} file. Save its scores as CSV or JSON.")
    try:
        text = read_text(path, LARGEST_FILE)
    except OSError as error:
        raise RunError(f"Cannot read {path}: {error.strerror or described(error)}.") from error
    except RunError as error:
        raise RunError(f"Cannot read {path}: {error}") from error
    if not text.strip():
        raise RunError(f"{path} is empty.")
    return text.removesuffix("\x1a")


def is_numeric(cell: str) -> bool:
    """Whether it is a number, or stands in the place of one."""
    return bool(readings(cell) or _NOT_FINITE.fullmatch(cell))


def csv_table(text: str, path: Path) -> Table:
    """Titles above the header, comments, empty rows and repeats of the header are passed over."""
    text = re.sub(r"\r\n?", "\n", text)
    delimiter = max(DELIMITERS, key=lambda each: _fit(text[:_SAMPLE], each))
    first, *others = text[:_SAMPLE].strip().split("\n")
    if delimiter == "," and "," not in first and all(map(readings, filter(None, others))):
        delimiter = ";"  # one column, with decimal commas
    try:
        *lines, last = split_rows(f"{text}\n{_END}", path, delimiter)
    except ValueError as error:
        raise RunError(
            f"{error}." if str(path) in str(error) else f"{path} has a quote that is never closed."
        ) from error
    if last.cells != [_END]:
        raise RunError(f"{path} has a quote that is never closed, somewhere below line {last.line}.")
    rows = [Row(f"{path}, line {line.line}", [unquote(cell).strip() for cell in line.cells]) for line in lines]
    rows = [row for row in rows if row.filled and not all(map(_RULE.fullmatch, row.filled)) and not _is_comment(row)]
    header, body = _parted(_with_one_header(rows), path)
    body = [row for row in body if row.filled != [name for name in header if name]]
    if body and len(body[0].filled) > 1 and all(map(_UNIT.fullmatch, body[0].filled)):
        del body[0]
    while body and len(header) > 1 and len(body[-1].filled) == 1 and not is_numeric(body[-1].filled[0]):
        footnote = body.pop()
        note(f"{footnote.place} is passed over: it has only {shown(footnote.filled[0])}.")
    for row in body:
        if _width(row) > len(header):
            advice = " A decimal comma or a comma in a name needs quotes around its cell." if delimiter == "," else ""
            raise RunError(f"{row.place}: {_width(row)} values under {len(header)} columns.{advice}")
        row.cells[:] = (row.cells + [""] * len(header))[: len(header)]
    return Table(str(path), header, body, delimiter)


def _fit(text: str, delimiter: str) -> tuple[bool, int, bool]:
    """Whether it parts most rows, and how many numbers that gives. In a tie, commas are the decimal marks."""
    try:
        rows = [line.cells for line in split_rows(text, Path(), delimiter)]
    except ValueError:
        return False, -1, False
    parts_most = 2 * sum(len(cells) > 1 for cells in rows) > len(rows)
    return parts_most, sum(bool(readings(unquote(cell))) for cells in rows for cell in cells), delimiter != ","


def _is_comment(row: Row) -> bool:
    first, *rest = row.filled
    if first.startswith("#") and looks_like_task(first.lstrip("# ")):
        note(f"{row.place} is passed over, since it begins with #.")
        return True
    return (
        first.startswith("#") and not is_numeric(first) and not any(is_numeric(cell) or role_of(cell) for cell in rest)
    )


def _width(row: Row) -> int:
    return max(at for at, cell in enumerate(row.cells, start=1) if cell)


def _with_one_header(rows: list[Row]) -> list[Row]:
    """Names over several columns each, with those columns' runs in the row below, become `PPO run 1` and so on."""
    for at, (upper, lower) in enumerate(itertools.pairwise(rows[:_MOST_TITLES])):
        width = max(_width(upper), _width(lower))
        above, below = ((row.cells + [""] * width)[:width] for row in (upper, lower))
        start = next((column for column, cell in enumerate(below) if run_stem(cell) == ""), width)
        groups = above[start:]
        for column in range(1, len(groups)):  # a merged cell is saved as its first
            groups[column] = groups[column] or groups[column - 1]
        spans = Counter(groups)
        if (
            len(spans) > 1
            and all(name and span > 1 and not is_numeric(name) for name, span in spans.items())
            and all(run_stem(cell) == "" or is_summary(cell) for cell in below[start:])
            and all(not cell or role_of(cell) for cell in above[:start] + below[:start])
            and (start or not all(map(is_numeric, below)))
        ):
            # The corner of a data frame names its two rows of columns, and a third row names the rest.
            rest, corner = rows[at + 2 :], [cell or over for over, cell in zip(above[:start], below[:start])]
            if rest and _width(rest[0]) <= start and all(map(role_of, rest[0].filled)):
                corner = (rest.pop(0).cells + [""] * start)[:start]
            elif corner and role_of(corner[-1]) == "run":
                corner[-1] = above[start - 1] if role_of(above[start - 1]) == "task" else ""
            runs = [
                cell if is_summary(cell) else f"{name} run {re.sub(r'[^0-9]', '', cell)}"
                for name, cell in zip(groups, below[start:])
            ]
            return [*rows[:at], Row(lower.place, corner + runs), *rest]
    return rows


def _parted(rows: list[Row], path: Path) -> tuple[list[str], list[Row]]:
    """The header is the last row that could be one before the first row of scores."""
    with_numbers = [row for row in rows if any(map(readings, row.cells))]
    if not with_numbers:
        advice = "" if len(rows) < 2 else " Each needs a cell of its own, between commas, semicolons or tabs."
        raise RunError(f"{path} has no scores.{advice}")
    least = min(2, Counter(len(row.filled) for row in with_numbers).most_common(1)[0][0])
    header: Row | None = None
    for at, row in enumerate(rows):
        has_numbers = any(map(is_numeric, row.cells))
        if len(row.filled) >= least and _is_header(row) and (header is None or _is_better(row, header)):
            header = row
        elif header is not None and has_numbers and (_roles(header) or not _is_remark(row, rows[at + 1 : at + 8])):
            return header.cells[: _width(header)], rows[rows.index(header) + 1 :]
        elif header is None and len(row.filled) > 1 and looks_like_task(row.filled[0]) and is_numeric(row.filled[1]):
            return _missing_header(rows[at:], path), rows[at:]
    if header is None:
        raise RunError(f"{path} has no row that names its columns. Add one, such as task,run,score.")
    raise RunError(f"{path} has no scores below {header.place.rpartition(', ')[2]}, which names its columns.")


def _roles(row: Row) -> int:
    return sum(role_of(cell) is not None for cell in row.cells)


def _is_header(row: Row) -> bool:
    """Its cells are names, but for runs that are only numbered."""
    numbers = [cell for cell in row.cells if is_numeric(cell)]
    if not numbers or not all(map(str.isdecimal, numbers)) or is_numeric(row.cells[0]):
        return not numbers
    are_counted = len(numbers) > 1 and numbers in ([str(n + start) for n in range(len(numbers))] for start in (0, 1))
    is_named = numbers == row.filled or role_of(row.filled[0]) in ("task", "method")
    return len(set(numbers)) == len(numbers) and (is_named or (are_counted and not looks_like_task(row.filled[0])))


def _is_better(row: Row, above: Row) -> bool:
    if any(map(is_numeric, row.cells)):
        return (_roles(row), len(row.filled)) > (_roles(above), len(above.filled))
    return _roles(row) >= _roles(above)


def _is_remark(row: Row, below: list[Row]) -> bool:
    """Such as `Seeds,5` among the titles, where the header is still to come."""
    return any(_roles(other) and _is_header(other) and len(other.filled) >= len(row.filled) for other in below)


def _missing_header(rows: list[Row], path: Path) -> list[str]:
    tasks, width = [row.filled[0] for row in rows], max(map(_width, rows))
    start = next(at for at, cell in enumerate(rows[0].cells) if cell)
    if width - start == 2:
        return [""] * start + ["task", "score"]
    if len(set(tasks)) < len(tasks):
        raise RunError(f"{path} has no row that names its columns. Add one, such as task,run,score.")
    note(f"{path} has no row that names its columns, so each row is read as a task and the scores of its runs.")
    return [""] * start + ["task", *(f"run {number}" for number in range(1, width - start))]


class Numbers:
    """Reads the cells of some columns, which together tell whether the decimal mark is a point or a comma."""

    def __init__(self, table: Table, columns: Sequence[int]) -> None:
        cells = {row.cells[at]: row.place for row in reversed(table.rows) for at in columns}
        self._readings = {cell: readings(cell) for cell in cells}
        proofs = {mark: cell for cell, found in self._readings.items() if len(found) == 1 for mark in found}
        if len(proofs) > 1:
            point, comma = proofs["."], proofs[","]
            raise RunError(
                f"{cells[comma]}: {shown(comma)} has a decimal comma, but {shown(point)} has a decimal point "
                f"({cells[point].rpartition(', ')[2]}). Use one of the two throughout."
            )
        self._mark = next(iter(proofs), None)
        self._has_plain_thousands = any(re.match(r"\W?[0-9]{4}", cell) for cell in cells)
        self._delimiter = table.delimiter

    def read(self, row: Row, at: int, what: str) -> float:
        """`what` names the cell in a message."""
        cell = row.cells[at]
        found = self._readings[cell]
        if len(set(found.values())) == 1:
            return next(iter(found.values()))
        if not found:
            raise RunError(f"{row.place}: {what} is {shown(cell) if cell else 'missing'}{_fault(cell)}")
        mark = self._mark or ("." if "." in cell and self._delimiter != ";" else None)
        if mark is None or (mark not in cell and self._has_plain_thousands):
            small, large = sorted(found.values(), key=abs)
            raise RunError(
                f"{row.place}: {what} is {shown(cell)}, which could be {small:g} or {large:.0f}. Save the numbers with "
                "no thousands separator, and with more or fewer than three decimals."
            )
        return found[mark]


def _fault(cell: str) -> str:
    if not cell or _NOT_FINITE.fullmatch(cell):
        return ". Each must be a finite number: put it right, or delete that entry."
    if re.search(r"\N{PLUS-MINUS SIGN}|\+/?-|\d\s*\(", cell):
        return ", which sums up several runs. Each run's own score is needed."
    return ", which is not a plain number. Write it with no unit, sign of percent or remark."
