"""The run folder: making a new one, and finding and opening one that exists."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from canter.experiment.errors import RunError, described, nearest
from canter.experiment.settings import Settings, read_settings, write_settings

RUNS = Path("runs")
_SETTINGS, _MODEL, _LOGS, _CHECKPOINTS = "settings.yml", "model.zip", "logs", "checkpoints"


@dataclass(frozen=True)
class Run:
    """A run folder. Nothing in it is trusted: it may have come from anyone."""

    folder: Path
    settings: Settings

    @property
    def model_file(self) -> Path:
        return self.folder / _MODEL

    @property
    def statistics_file(self) -> Path:
        return self.folder / "vecnormalize.zip"

    @property
    def curve_file(self) -> Path:
        return self.folder / "learning-curve.png"

    @property
    def logs(self) -> Path:
        return self.folder / _LOGS

    @property
    def progress_file(self) -> Path:
        return self.logs / "progress.csv"

    @property
    def checkpoints(self) -> Path:
        return self.folder / _CHECKPOINTS

    @property
    def finished_file(self) -> Path:
        """It is written last. A model file says nothing: a run that is stopped leaves one too."""
        return self.folder / "finished"

    @property
    def is_finished(self) -> bool:
        return self.finished_file.exists()


@contextlib.contextmanager
def sole_writer(folder: Path) -> Iterator[None]:
    """Holds the lock that `learn` takes, and from before anything in the run folder is touched."""
    from canter.training.resume import FolderInUse, FolderLock  # with PyTorch, which reading a run has no need of

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FolderLock(folder / _CHECKPOINTS))
        except FolderInUse as error:
            raise RunError(
                f"{folder} is in use: another process is training into it. Wait for that one to end, or stop it."
            ) from error
        yield


def create_run(settings: Settings, folder: Path | None = None) -> Run:
    """Claims `folder`, which must be new or empty, or else the next numbered one under `runs`."""
    try:
        if folder is None:
            folder = _claim_numbered(settings)
        check_unused(folder)
        with sole_writer(folder):
            check_unused(folder)  # another run may have just taken it
            (folder / _LOGS).mkdir(exist_ok=True)
            write_settings(settings, folder / _SETTINGS)
    except OSError as error:
        raise RunError(f"Cannot write a run in {folder or RUNS} ({described(error)}).") from error
    return Run(folder, settings)


def check_unused(folder: Path) -> None:
    if os.path.isdir(folder):
        if (folder / _SETTINGS).exists():
            raise RunError(f"{folder} already holds a run. Choose a new folder, or delete that one first.")
        if not all(map(_is_from_a_false_start, folder.iterdir())):
            raise RunError(f"{folder} is not empty, and a run needs a folder of its own, such as {folder / 'run'}.")
    elif os.path.lexists(folder):
        raise RunError(f"{folder} is a file, and a run needs a folder.")


def _is_from_a_false_start(entry: Path) -> bool:
    """What a process leaves that is killed before it has written the settings."""
    if entry.name in (_LOGS, _CHECKPOINTS) and entry.is_dir():
        return all(inner.name == "lock" for inner in entry.iterdir())
    return entry.name.startswith(f".{_SETTINGS}.") and entry.suffix == ".tmp"


def _claim(folder: Path) -> bool:
    """Only one of several processes can make the same subfolder."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        (folder / _LOGS).mkdir()
    except FileExistsError:
        return False
    return True


def _claim_numbered(settings: Settings) -> Path:
    from canter.log.logger import get_latest_run_id  # reading a run has no need of the logger's imports

    stem = re.sub(r"[^\w.-]+", "-", f"{settings.algorithm}_{settings.env.rpartition(':')[2]}")
    numbers = itertools.count(get_latest_run_id(RUNS, stem) + 1)
    return next(filter(_claim, (RUNS / f"{stem}_{number}" for number in numbers)))


def run_folder_of(path: Path) -> Path | None:
    """The run folder that `path` is, or is the model or the settings file of."""
    return folder if _is_run(folder := _meant_folder(path)) else None


def _meant_folder(path: Path) -> Path:
    return path.parent if path.name in (_MODEL, _SETTINGS) and not path.is_dir() else path


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run whose folder, model or settings file is `path`."""
    path = Path(path).expanduser()
    if _is_run(folder := _meant_folder(path)):
        return Run(folder, read_settings(folder / _SETTINGS))
    if path.is_file() and folder == path:
        raise RunError(f"{path} is neither a run folder nor the {_MODEL} in one.")
    fault = f"{folder} is not a run folder: it has no {_SETTINGS}." if folder.is_dir() else f"There is no run {folder}."
    match = _nearest_run(folder)
    raise RunError(f"{fault} Did you mean {match}?" if match else fault)


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / _SETTINGS)


def _nearest_run(typed: Path) -> Path | None:
    """The latest run inside `typed` or, failing that, the one with the nearest name beside it or under `runs`."""
    if inside := _runs_in(typed):
        return max(inside, key=lambda folder: (folder / _SETTINGS).stat().st_mtime)
    if _is_run(typed.parent):
        return typed.parent
    by_name = {folder.name: folder for parent in (RUNS, typed.parent) for folder in _runs_in(parent)}
    match = nearest(typed.name, by_name)
    return by_name[match] if match else None


def _runs_in(parent: Path) -> list[Path]:
    try:
        return sorted(filter(_is_run, parent.iterdir()))
    except OSError:
        return []
