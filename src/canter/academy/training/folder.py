"""The results folder.

A save is a numbered folder under `run_logs/resume`, which counts once `training_status.json` names it. The files that
users take are copied from it afterwards, and again on a resume. So a kill at any moment leaves one consistent state.
"""

import contextlib
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from canter.academy.training.names import check_run_id
from canter.academy.training.status import BrainStatus, DamagedSave, Status, read_status, status_bytes
from canter.experiment.errors import RunError, described, nearest
from canter.log.journal import checksum_of
from canter.store.atomic import atomic_write, remove_leftovers, sync_folder, write_file

MODEL, BEST, LOG = "checkpoint.zip", "best.zip", "log.zip"
_SAVE = re.compile(r"(\d{1,18})(\.json)?")
_OF_A_BRAIN = re.compile(
    r"checkpoint\.zip|best\.(zip|onnx)|progress\.csv|events\.out\.tfevents\..*"
    r"|\.(progress\.csv|tensorboard|events\.out\.tf-events\..*)\.(kept|dropped)"
)


class Save(NamedTuple):
    folder: Path
    status: Status
    outline: dict[str, Any]


class ResultsFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.run_logs = path, path / "run_logs"
        self.configuration, self.status_file = path / "configuration.yaml", self.run_logs / "training_status.json"
        self.saves = self.run_logs / "resume"
        self.parts, self.pending = self.saves / "parts", self.saves / "pending"
        """Copies of the logs; and best models that wait for the next save."""
        self._last: int | None = None

    @classmethod
    def of_run(cls, results_dir: str, run_id: str) -> "ResultsFolder":
        check_run_id(run_id)
        return cls(Path(results_dir).expanduser().absolute() / run_id)

    def onnx_file(self, brain: BrainStatus) -> Path:
        return self.path / f"{brain.stem}.onnx"

    def numbered(self, brain: BrainStatus, step: int, extension: str) -> Path:
        return self.path / brain.stem / f"{brain.stem}-{step}.{extension}"

    def has_saves(self) -> bool:
        return self.status_file.exists() or bool(self._status_copies())

    def is_used(self) -> bool:
        """A start that failed before its first save does not count. Another program's files do."""
        if not self.path.is_dir():
            return False
        if self.saves.is_dir():
            return self.has_saves() or any(self.path.glob("*.onnx")) or any(self.path.glob("*/*.zip"))
        return self.has_saves() or any(name != "run_logs" and name[0] != "." for name in os.listdir(self.path))

    def missing_run(self) -> str:
        """A sentence for when there are no saves."""
        runs = [path.parent.parent.name for path in self.path.parent.glob("*/run_logs/training_status.json")]
        match = nearest(self.path.name, runs)
        return f"There is no saved run in {self.path}." + (f" Did you mean {match}?" if match else "")

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        from canter.training.resume.lock import FolderInUse, FolderLock

        with contextlib.ExitStack() as held:
            try:
                held.enter_context(FolderLock(self.run_logs))
            except FolderInUse as error:
                raise RunError(
                    f"{self.path} is in use: another process is training into it. Wait for that one to end, or choose "
                    "another --run-id."
                ) from error
            except OSError as error:
                raise RunError(f"Cannot write a run in {self.path} ({described(error)}).") from error
            yield

    # Reading

    def find_save(self) -> Save:
        """The newest that is whole."""
        faults, newest = [], None
        for path in (self.status_file, *self._status_copies()):
            if not path.exists() or (newest is not None and int(path.stem) > newest):  # that one was never finished
                continue
            try:
                status, outline = read_status(path)
                newest = status.number if path == self.status_file else newest
                self._verify(status)
            except DamagedSave as fault:
                faults.append(str(fault))
                continue
            if faults:
                steps = ", ".join(f"{name} at step {brain.steps:,}" for name, brain in status.brains.items())
                warnings.warn(f"{faults[0]}. The run falls back to save {status.number}: {steps}.", stacklevel=2)
            self._last = status.number
            return Save(self.saves / str(status.number), status, outline)
        raise RunError(
            f"No save in {self.path} is whole. {'. '.join(dict.fromkeys(faults))}. To train on from its models, start "
            f"another run with --initialize-from={self.path.name}."
        )

    def _status_copies(self) -> list[Path]:
        found = [path for path in self.saves.glob("*.json") if _SAVE.fullmatch(path.name)]
        return sorted(found, key=lambda path: -int(path.stem))

    def _verify(self, status: Status) -> None:
        folder = self.saves / str(status.number)
        found = _contents(folder)
        for name, expected in status.files.items():
            if found.get(name) != expected:
                raise DamagedSave(f"{folder / name} is {'damaged' if name in found else 'missing'}")

    # Writing, for the holder of the lock

    def start_over(self) -> None:
        """Deletes the files of the run that was here, by name, and nothing that the user has put beside them."""
        brains: list[BrainStatus] = []
        for path in (self.status_file, *self._status_copies()):
            with contextlib.suppress(RunError):
                brains += read_status(path)[0].brains.values()
        self.saves.mkdir(exist_ok=True)
        for path in (*self._status_copies()[::-1], self.status_file):  # first, so that no half of a run is resumed
            path.unlink(missing_ok=True)
        for brain in brains:
            self.clear_brain(brain)
        for entry in self.saves.iterdir():
            _remove(entry)
        self._last = None

    def tidy(self) -> None:
        """Deletes what a killed process left unfinished."""
        _remove(self.pending)
        for folder in (self.path, self.run_logs, self.saves, *filter(Path.is_dir, self.path.iterdir())):
            remove_leftovers(folder)

    def clear_brain(self, brain: BrainStatus) -> None:
        folder = self.path / brain.stem
        self.onnx_file(brain).unlink(missing_ok=True)
        for file in folder.iterdir() if folder.is_dir() else ():
            if _OF_A_BRAIN.fullmatch(file.name) or _step_in(file, brain) is not None:
                file.unlink()
        with contextlib.suppress(OSError):
            folder.rmdir()

    def new_save(self) -> Path:
        folder = self.saves / str((self._last or 0) + 1)
        self._remove_saves(keep=range((self._last or 0) + 1))
        folder.mkdir(parents=True)
        return folder

    def commit(self, save: Save) -> None:
        save.status.files = _contents(save.folder)
        sync_folder(save.folder)
        text = status_bytes(save.status, save.outline)
        write_file(save.folder.with_suffix(".json"), text)
        write_file(self.status_file, text)
        before, self._last = self._last, save.status.number
        self._remove_saves(keep=(before, self._last))

    def _remove_saves(self, keep: Any) -> None:
        for entry in sorted(self.saves.iterdir(), reverse=True):  # each status goes before its folder
            if (match := _SAVE.fullmatch(entry.name)) and int(match[1]) not in keep:
                _remove(entry)

    def publish(self, save: Save, brain: BrainStatus) -> None:
        """Copies a brain's models to where users look for them, and deletes its oldest checkpoints."""
        source, folder = save.folder / brain.stem, self.path / brain.stem
        _copy(source / MODEL, folder / MODEL)
        if (source / BEST).exists():
            (folder / "best.onnx").unlink(missing_ok=True)
            _copy(source / BEST, folder / BEST)
        if brain.steps in brain.checkpoints:
            _copy(source / MODEL, self.numbered(brain, brain.steps, "zip"))
        for file in folder.iterdir() if brain.checkpoints else ():
            if (step := _step_in(file, brain)) is not None and step < brain.checkpoints[0]:
                file.unlink()


def _copy(source: Path, target: Path) -> None:
    with source.open("rb") as old, atomic_write(target) as new:
        shutil.copyfileobj(old, new)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _step_in(file: Path, brain: BrainStatus) -> int | None:
    match = re.fullmatch(rf"{re.escape(brain.stem)}-(\d{{1,18}})\.(zip|onnx)", file.name)
    return int(match[1]) if match else None


def _contents(folder: Path) -> dict[str, tuple[int, ...]]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): checksum_of(file, 0, file.stat().st_size) for file in files}
