"""One run's TensorBoard event files as part of its state. Every process adds a file, and their names end alike."""

import os
import re
import secrets
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from canter.log.kept import FileCopy
from canter.log.marks import Mark, beside

_EVENT_FILE = re.compile(r"events\.out\.tfevents\.(?P<second>\d+)(?P<rest>\.[^/\\]*\.canter-[0-9a-f]{12})")


def event_files_in(folder: Path) -> list[str]:
    """Those that canter wrote."""
    return sorted(filter(_EVENT_FILE.fullmatch, os.listdir(folder))) if folder.is_dir() else []


class EventFiles:
    """Files are cut back, since only some readers obey an event that tells them to forget later steps."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.suffix = f".canter-{secrets.token_hex(6)}"
        self._folder = Path(os.path.abspath(folder))
        self.mark = Mark(self._folder / "tensorboard")
        self._copies: dict[tuple[str, str], FileCopy] = {}

    def capture(self, folder: Path, subfolders: Iterable[str]) -> dict[str, Any]:
        """`subfolders` are those that `add_scalars` has made."""
        self.mark.check_free()
        self.mark.take(folder)
        for inner in ("", *subfolders):
            for name in event_files_in(self._folder / inner):
                if name.endswith(self.suffix) and (inner, name) not in self._copies:
                    self._copies[inner, name] = FileCopy(self._folder / inner / name)
        return {
            "suffix": self.suffix,
            "files": [[*place, copy.capture(folder)] for place, copy in sorted(self._copies.items())],
            "others": [name for name in event_files_in(self._folder) if not name.endswith(self.suffix)],
        }

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        """No writer may be open."""
        self._folder.mkdir(parents=True, exist_ok=True)
        self.mark.take(folder)
        self._copies = {}
        next_seconds: dict[str, int] = {}
        for inner, name, saved in reversed(state["files"]):
            if not (match := _EVENT_FILE.fullmatch(name)) or inner != Path(inner).name or inner == "..":
                raise ValueError(f"A checkpoint names {os.path.join(inner, name)!r}, which is no event file.")
            # Readers go by name, so each file must begin in an earlier second than the next, whatever the clocks said.
            second = next_seconds[inner] = min(int(match["second"]), next_seconds.get(inner, int(time.time())) - 1)
            name = f"events.out.tfevents.{second:010}{match['rest']}"
            if os.path.exists(old := self._folder / inner / match[0]):
                old.replace(old.with_name(name))
            self._copies[inner, name] = copy = FileCopy(self._folder / inner / name)
            copy.restore(saved, folder, keep_dropped=False)
        self._remove_later_files((self.suffix, state["suffix"]), state["others"])
        if re.fullmatch(r"\.canter-[0-9a-f]{12}", state["suffix"]):
            self.suffix = state["suffix"]

    def _remove_later_files(self, own_suffixes: tuple[str, str], others: list[str]) -> None:
        for inner in ("", *(entry.name for entry in os.scandir(self._folder) if entry.is_dir())):
            for name in event_files_in(self._folder / inner) if os.access(self._folder / inner, os.R_OK) else ():
                file = self._folder / inner / name
                if (inner, name) in self._copies:
                    continue
                if name.endswith(own_suffixes):
                    file.unlink()
                elif not inner and name not in others:  # from a process that died before its restore, most likely
                    file.replace(beside(file, "dropped"))
