"""The files of a checkpoint folder: which are there, which to go on from, and which to delete."""

import contextlib
import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple

from canter.data.replay.increments import BufferCheckpoints
from canter.store.archive import open_archive
from canter.store.atomic import remove_leftovers
from canter.store.errors import ArchiveError, NewerFormatError, reporting
from canter.store.state import ResumeWarning
from canter.version import __version__

Folder = str | os.PathLike[str]
VERSION = 1
HEAD, STATE = ":checkpoint", ":running state"
"""The keys that a checkpoint has beyond those of a model file."""
_COUNTS = ("call", "step", "last_step", "iteration")
_NAME = re.compile(r"checkpoint-(\d{1,18})\.zip")


class Saved(NamedTuple):
    path: Path
    head: dict[str, Any]

    def state(self) -> dict[str, Any]:
        with open_archive(self.path, "model") as archive:
            return archive.read(STATE)


def _numbered(folder: Path) -> list[tuple[int, Path]]:
    names = os.listdir(folder) if folder.is_dir() else []
    return sorted((int(match[1]), folder / name) for name in names if (match := _NAME.fullmatch(name)))


def newest_checkpoint(folder: Folder) -> Path | None:
    """The latest file that `learn(checkpoint_dir=folder)` has written, which `load` opens as it does any model."""
    return next((path for _, path in reversed(_numbered(Path(folder)))), None)


def read_head(path: Path) -> Saved:
    """Also checks every byte of the file."""
    with open_archive(path, "model") as archive:
        archive.verify()
        if HEAD not in archive.names:
            raise ArchiveError(f"Cannot load {path}: it is a model, and no checkpoint")
        head = archive.read(HEAD)
    with reporting(str(path)):
        is_newer = head["version"] > VERSION
        if not is_newer and ("buffer" not in head or any(type(head[name]) is not int for name in _COUNTS)):
            raise TypeError("its head is incomplete")
    if is_newer:
        raise NewerFormatError(
            f"Cannot load {path}: it is a checkpoint of version {head['version']}, from a newer canter. "
            f"This one ({__version__}) reads up to version {VERSION}: upgrade it."
        )
    return Saved(path, head)


class CheckpointFolder:
    """For the holder of its lock."""

    def __init__(self, path: Path) -> None:
        self.path, self.parts = path, path / "parts"
        self.parts.mkdir(exist_ok=True)
        remove_leftovers(path)
        remove_leftovers(self.parts)
        self.buffers = BufferCheckpoints(self.parts)
        self.last: Saved | None = None
        """The checkpoint that this process wrote last, or went on from."""
        self._number = max((number for number, _ in _numbered(path)), default=0)
        self._damaged: list[Path] = []

    def find_whole(self) -> Saved | None:
        """The newest checkpoint that is undamaged; None if the run has yet to begin."""
        errors = []
        for _, path in reversed(_numbered(self.path)):
            try:
                saved = read_head(path)
                if saved.head["buffer"] is not None:
                    self.buffers.verify(saved.head["buffer"])
            except NewerFormatError:
                raise
            except ArchiveError as error:
                errors.append(str(error).rstrip("."))
                self._damaged.append(path)
                continue
            if errors:
                warnings.warn(
                    f"{errors[0]}. The run falls back to {path.name}, of step {saved.head['step']:,}.",
                    ResumeWarning,
                    stacklevel=2,
                )
            self.last = saved
            return saved
        if errors:
            raise ArchiveError(
                f"No checkpoint in {self.path} is whole. {'. '.join(errors)}. To start again, use another folder."
            )
        return None

    def all_whole(self) -> list[Saved]:
        """The undamaged ones, newest first, of a run that has no replay buffer."""
        found = []
        for _, path in reversed(_numbered(self.path)):
            with contextlib.suppress(ArchiveError):
                found.append(read_head(path))
        return found

    def next_path(self) -> Path:
        self._number += 1
        return self.path / f"checkpoint-{self._number:06}.zip"

    def result_path(self, call: int) -> Path:
        return self.path / f"result-{call}.zip"

    def keep(self, newest: Saved) -> None:
        """Deletes all that neither it nor the one before needs."""
        kept = [each for each in (self.last, newest) if each is not None]
        self.last = newest
        for _, path in _numbered(self.path):
            if path in self._damaged:
                path.replace(path.with_suffix(".damaged"))
            elif all(path != each.path for each in kept):
                path.unlink()
        self.buffers.prune([each.head["buffer"] for each in kept if each.head["buffer"] is not None])
