"""The `csv` format: one row a dump, one column a key.

Text is always quoted and numbers never are, so `"007"` reads back as text.
"""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from canter.log.kept import KeptFile
from canter.log.optional import require
from canter.log.spreadsheets import quote, split_rows, typed, unquote
from canter.log.writers import Exclusions, KVWriter, to_builtin, values_for_text
from canter.store.atomic import write_file
from canter.store.state import capture_attributes, restore_attributes

if TYPE_CHECKING:
    import pandas

_PLAIN_KEY = re.compile(r"\w[\w/.\-]*")


class CSVOutputFormat(KVWriter):
    """Appends each dump to `filename`, after any rows that an earlier run left there.

    A new key adds a column. The wider file replaces the old one in a single step, so a kill loses no row.
    """

    _not_state = ("file", "keys", "_path", "_state")

    def __init__(self, filename: str | os.PathLike[str]) -> None:
        self._path = Path(filename).absolute()
        self._kept = KeptFile(self._path)
        self.keys: list[str] = []
        self.file: BinaryIO = self._path.open("ab")
        self._state: tuple[int, int] | None = None
        try:
            if not self._kept.mark.is_foreign:
                self._fit_columns([])
        except BaseException:
            self.file.close()
            raise

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if self.file.closed:
            raise ValueError(f"The log {self._path} is closed")
        values = values_for_text(key_values, key_excluded, ("csv",))
        if not values:
            return
        self._kept.mark.check_free()
        # The file differs from how we left it if another logger shares the folder, or the last write failed.
        if values.keys() - self.keys or self._state != self._file_state():
            self._fit_columns(list(values))
        self.file.write(_encode_rows([[_to_cell(values.get(key)) for key in self.keys]]))
        self.file.flush()
        self._state = self._file_state()

    def close(self) -> None:
        self.file.close()
        self._kept.mark.release()

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_attributes(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_attributes(self, state, folder)
        self._state = None  # so the next write reads the header

    def _file_state(self) -> tuple[int, int] | None:
        try:
            status = self._path.stat()
        except FileNotFoundError:
            return None
        return status.st_ino, status.st_size

    def _fit_columns(self, needed: list[str]) -> None:
        """Bring the file to whole rows under a header that has its present keys, then the rest of `needed`."""
        old = self._path.read_bytes() if self._path.exists() else b""
        keys, rows = _parse(old, self._path)
        keys += [key for key in needed if key not in keys]
        header = [key if _PLAIN_KEY.fullmatch(key) else quote(key) for key in keys]
        new = _encode_rows([header, *(row + [""] * (len(keys) - len(row)) for row in rows)]) if keys else b""
        if new != old:
            self.file.close()  # Windows cannot replace an open file
            try:
                write_file(self._path, new)
            finally:
                self.file = self._path.open("ab")
        elif not self._path.exists() or not os.path.samestat(os.fstat(self.file.fileno()), self._path.stat()):
            self.file.close()
            self.file = self._path.open("ab")
        self.keys, self._state = keys, self._file_state()


def read_csv(filename: str | os.PathLike[str]) -> pandas.DataFrame:
    """A `progress.csv` as a table, with text exactly as it was recorded and NaN where a dump lacked a key."""
    pd = require("pandas", "plot", purpose="reading logs")
    keys, rows = _parse(Path(filename).read_bytes(), Path(filename))
    for number, row in enumerate(rows, start=1):
        if len(row) > len(keys):
            raise ValueError(f"{os.fspath(filename)}: row {number} has {len(row)} values under {len(keys)} columns")
    return pd.DataFrame([dict(zip(keys, map(_from_cell, row))) for row in rows], columns=keys)


def csv_bytes(rows: Iterable[Iterable[Any]]) -> bytes:
    """Rows of values as a CSV file in which text stays text."""
    return _encode_rows([[_to_cell(value) for value in row] for row in rows])


def _to_cell(value: Any) -> str:
    if not isinstance(value, numbers.Real):  # NumPy's own scalars print their shortest form: 0.1 for a float32
        value = to_builtin(value)
    if value is None:
        return ""
    return str(value) if isinstance(value, numbers.Real) else quote(str(value))


def _from_cell(cell: str) -> Any:
    if not cell:
        return math.nan
    return unquote(cell) if cell.startswith('"') else typed(cell)


def _encode_rows(rows: list[list[str]]) -> bytes:
    return "".join(",".join(row) + "\n" for row in rows).encode(errors="backslashreplace")


def _parse(data: bytes, path: Path) -> tuple[list[str], list[list[str]]]:
    """The keys, and the rows with their cells still quoted. Empty rows and a half-written last row are left out."""
    text = data.decode("utf-8-sig", errors="replace")
    rows: list[list[str]] = []
    for _, row, is_ended in split_rows(text, path):
        if is_ended or not rows or len(row) >= len(rows[0]):
            while not row[-1] and len(row) > (len(rows[0]) if rows else 0):  # spreadsheets pad rows
                row.pop()
            rows.append(row)
    header = rows[0] if rows else []
    if "\0" in text[:4] or any(re.search("[;\t]", cell) for cell in header if not cell.startswith('"')):
        raise ValueError(f"{path} is no longer comma-separated UTF-8. Save it as 'CSV UTF-8' with commas, or move it.")
    return [unquote(cell) for cell in header], rows[1:]
