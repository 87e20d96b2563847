"""Bringing a log file back to what it held at a checkpoint, whatever has happened to it since."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

from canter.log.journal import Journal, chunks_of, has_checksum
from canter.log.marks import Mark, beside
from canter.store.state import ResumeWarning

_COMPARED = 4096


class FileCopy:
    """Copies what a file has gained at each checkpoint. It reads the file, so other writers' rows are kept too."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(path))
        self._journal: Journal | None = None

    def capture(self, folder: Path) -> dict[str, Any] | None:
        if not self.path.is_file():  # it is a pipe or a device, or has been deleted
            return None
        if self._journal is None or not self._journal.can_grow_in(folder):
            self._journal = Journal(folder)
        journal = self._journal
        with self.path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            ends = (0, min(_COMPARED, len(journal))), (max(len(journal) - _COMPARED, 0), len(journal))
            if any(b"".join(chunks_of(file, *span)) != b"".join(journal.read(*span)) for span in ends):
                journal.start_again()  # it was rewritten, as a CSV file is for a new column
            if size > len(journal):
                journal.extend(chunks_of(file, len(journal), size))
        return journal.state()

    def restore(self, state: dict[str, Any] | None, folder: Path, *, keep_dropped: bool = True) -> None:
        """In place, so that files which are open for appending stay valid. The copy outlasts a kill in the middle.

        :param keep_dropped: add what is taken out to a hidden file: it may be the work of some other run.
        """
        if state is None or (self.path.exists() and not self.path.is_file()):
            return
        journal = Journal(folder, state)
        size, self._journal = len(journal), journal if journal.is_whole() else None
        has_grown_only = has_checksum(self.path, 0, size, journal.checksum)
        if not has_grown_only and self._journal is None:
            warnings.warn(
                f"{self.path} has changed since the checkpoint, and its copy {journal.path} is missing or damaged. "
                "It goes on as it is, so rows may be missing or doubled.",
                ResumeWarning,
                stacklevel=2,
            )
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.path.touch()
        with self.path.open("r+b") as file:
            kept = size if has_grown_only else 0
            if keep_dropped and file.seek(0, os.SEEK_END) > kept:
                file.seek(kept)
                with beside(self.path, "dropped").open("ab") as dropped:
                    shutil.copyfileobj(file, dropped)
            if not has_grown_only:
                file.seek(0)
                file.writelines(journal.read())
            file.truncate(size)


class KeptFile:
    """A log file as part of a run's state. Make it before the file is opened, and hold it as an attribute.

    :param stream: the open file, if it does not always write at the end.
    """

    def __init__(self, path: str | os.PathLike[str], stream: Any = None) -> None:
        self.mark, self._copy, self._stream = Mark(path), FileCopy(path), stream
        self.name = os.path.basename(path)

    def _capture_state(self, folder: Path) -> dict[str, Any] | None:
        self.mark.check_free()
        self._take(folder)
        return self._copy.capture(folder)

    def _restore_state(self, state: dict[str, Any] | None, folder: Path) -> None:
        self._take(folder)
        self._copy.restore(state, folder)
        if self._stream is not None and not self._stream.closed:
            self._stream.seek(0, os.SEEK_END)

    def _take(self, folder: Path) -> None:
        if self._stream is not None and not self._stream.closed:
            self._stream.flush()
        if self._copy.path.is_file():
            self.mark.take(folder)


def keep_open_file(owner: Any, attribute: str) -> None:
    """Makes a file that another library or the user has opened part of its owner's state, if it is an ordinary one."""
    attributes = getattr(owner, "__dict__", {})
    stream = attributes.get(attribute)
    name = getattr(stream, "name", None)
    if attributes.get("_kept") is not None or not isinstance(name, str | os.PathLike) or not os.path.isfile(name):
        return
    try:
        is_usable = stream.writable() and os.path.samefile(stream.buffer.raw.fileno(), name)  # type: ignore[union-attr]
    except (AttributeError, OSError, ValueError):  # it is closed, or is no plain text file
        return
    if is_usable:
        attributes["_kept"] = KeptFile(name, stream)
