"""The `json` format: one object a line."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.log.kept import KeptFile
from canter.log.optional import require
from canter.log.reading.text import json_objects
from canter.log.writers import Exclusions, KVWriter, to_builtin, values_for_text

if TYPE_CHECKING:
    import pandas


class JSONOutputFormat(KVWriter):
    """Appends each dump to `filename` as a line of JSON, after any lines that an earlier run left there."""

    _not_state = ("file",)

    def __init__(self, filename: str | os.PathLike[str]) -> None:
        self._kept = KeptFile(filename)
        if not self._kept.mark.is_foreign:
            _end_last_line(filename)
        self.file = open(filename, "a", encoding="utf-8")  # noqa: SIM115

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if values := values_for_text(key_values, key_excluded, ("json",)):
            if self._kept.mark.is_foreign:
                self._kept.mark.check_free()
                _end_last_line(self.file.name)
            self.file.write(json.dumps(values, default=_encode) + "\n")
            self.file.flush()

    def close(self) -> None:
        self.file.close()
        self._kept.mark.release()


def read_json(filename: str | os.PathLike[str]) -> pandas.DataFrame:
    """A `progress.json` as a table with a row for each dump. A last line that is half written is left out."""
    pd = require("pandas", "plot", purpose="reading logs")
    return pd.DataFrame(json_objects(Path(filename)))


def _encode(value: Any) -> Any:
    plain = to_builtin(value)
    return str(value) if plain is value else plain


def _end_last_line(filename: str | os.PathLike[str]) -> None:
    """Make sure that the next line starts afresh: end a whole last line, and drop one that a kill cut short."""
    with open(filename, "a+b") as file:
        file.seek(0)
        last = b""
        for last in file:  # noqa: B007
            pass
        if not last or last.endswith(b"\n"):
            return
        try:
            json.loads(last)
        except ValueError:
            file.truncate(file.tell() - len(last))
        else:
            file.write(b"\n")
