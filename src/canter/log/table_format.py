"""The `stdout` and `log` formats: tables and messages for people to read."""

import os
import sys
import warnings
from pathlib import Path
from typing import Any, TextIO

from canter.log.kept import KeptFile
from canter.log.writers import Exclusions, KVWriter, SeqWriter, values_for_text


class HumanOutputFormat(KVWriter, SeqWriter):
    """Prints each dump as a table, with keys grouped by what precedes their first `/`.

    Args:
        filename_or_file: A path to append to, or an open text stream, which stays the caller's to close.
        max_length: Keys and values longer than this are shortened.
    """

    _not_state = ("file", "own_file", "max_length")
    _kept: KeptFile | None = None

    def __init__(self, filename_or_file: str | os.PathLike[str] | TextIO, max_length: int = 36) -> None:
        self.max_length = max_length
        self.own_file = isinstance(filename_or_file, str | os.PathLike)
        self.file: TextIO
        if isinstance(filename_or_file, str | os.PathLike):
            self._kept = KeptFile(filename_or_file)
            self.file = open(filename_or_file, "a", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
        elif hasattr(filename_or_file, "write"):
            self.file = getattr(filename_or_file, "rich_proxied_file", filename_or_file)
        else:
            raise ValueError(f"Expected a path or an open text file, got {filename_or_file!r}")

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        rows = self._rows(values_for_text(key_values, key_excluded, ("stdout", "log")))
        if not key_values:
            warnings.warn("Tried to write empty key-value dict", stacklevel=2)
        if not rows:
            return
        left, right = (max(map(len, column)) for column in zip(*rows))
        body = [f"| {label:<{left}} | {text:<{right}} |" for label, text in rows]
        rule = "-" * len(body[0])
        self._emit("\n".join([rule, *body, rule]))

    def write_sequence(self, sequence: list[str]) -> None:
        self._emit(" ".join(sequence))

    def greet(self, message: str) -> None:
        """Write the first message of a run, unless the file is from an earlier start of the same run."""
        if self.own_file and self._kept is not None:
            line = (message + os.linesep).encode(errors="backslashreplace")
            is_alone = os.fstat(self.file.fileno()).st_size == len(line) and Path(self.file.name).read_bytes() == line
            if self._kept.mark.was_set or is_alone:
                return
        self._emit(message)

    def close(self) -> None:
        if self._kept is not None:
            self._kept.mark.release()
        if self.own_file:
            self.file.close()

    def _rows(self, values: dict[str, Any]) -> list[tuple[str, str]]:
        rows: dict[tuple[str, str], str] = {}
        for key in sorted(values):
            group, slash, name = key.partition("/")
            if group and slash:
                rows.setdefault((group, self._truncate(group + slash)), "")
                place = group, self._truncate("   " + name)
            else:
                place = "", self._truncate(key)
            if place in rows:
                raise ValueError(
                    f"Key {key!r} is truncated to {place[1].strip()!r}, the same as another key. "
                    "Shorten it, or raise this format's `max_length`."
                )
            value = values[key]
            text = f"{value:<8.3g}" if isinstance(value, float) else str(value)
            rows[place] = self._truncate(" ".join(text.splitlines()))
        return [(label, text) for (_, label), text in rows.items()]

    def _truncate(self, string: str) -> str:
        return string if len(string) <= self.max_length else string[: self.max_length - 3] + "..."

    def _emit(self, text: str) -> None:
        if self._kept is not None:
            self._kept.mark.check_free()
        # A live progress bar puts a stand-in in `sys.stdout` that prints above the bar; anything else smears it.
        behind_bar = getattr(sys.stdout, "rich_proxied_file", None) is self.file
        stream = sys.stdout if behind_bar else self.file
        stream.write(text + "\n")
        stream.flush()
