"""The run folder: making a new one, and finding and opening one that exists."""

import contextlib
import itertools
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from canter.experiment.errors import RunError, described, nearest
from canter.experiment.settings import Settings, differences, read_settings, write_settings
from canter.store.atomic import write_file

RUNS = Path("runs")
_SETTINGS, _MODEL, _LOGS, _CHECKPOINTS = "settings.yml", "model.zip", "logs", "checkpoints"
_BEST_MODEL = "best_model.zip"
SEEDS_FILE, SEEDS_LOCK = "seeds.json", ".lock"
"""In a folder of several seeds."""


@dataclass(frozen=True)
class Run:
    """A run folder. Nothing in it is trusted: it may have come from anyone."""

    folder: Path
    settings: Settings

    @property
    def model_file(self) -> Path:
        return self.folder / _MODEL

    @property
    def best_model_file(self) -> Path:
        """The model at its best evaluation. It carries the normalisation statistics of that moment."""
        return self.folder / _BEST_MODEL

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
    def error_file(self) -> Path:
        return self.logs / "error.txt"

    @property
    def is_finished(self) -> bool:
        return self.finished_file.exists()

    def mark_finished(self, steps: int) -> None:
        write_file(self.finished_file, f"{steps} steps\n".encode())


@contextlib.contextmanager
def sole_writer(folder: Path, locked: str = _CHECKPOINTS) -> Iterator[None]:
    """Holds the lock that `learn` takes, and from before anything in the run folder is touched."""
    from canter.training.resume import FolderInUse, FolderLock  # with PyTorch, which reading a run has no need of

    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FolderLock(folder / locked))
        except FolderInUse as error:
            raise RunError(
                f"{folder} is in use: another process is training into it. Wait for that one to end, or stop it."
            ) from error
        yield


def create_run(settings: Settings, folder: Path | None = None) -> Run:
    """Claims `folder`, which must be new or empty, or else the next numbered one under `runs`."""
    try:
        if folder is None:
            folder = claim_numbered(settings)
        check_unused(folder)
        with sole_writer(folder):
            check_unused(folder)  # another run may have just taken it
            (folder / _LOGS).mkdir(exist_ok=True)
            write_settings(settings, folder / _SETTINGS)
    except OSError as error:
        raise RunError(f"Cannot write a run in {folder or RUNS} ({described(error)}).") from error
    return Run(folder, settings)


def check_from_command(run: Run) -> None:
    """An `Experiment` leaves a run folder too, whose settings only describe it."""
    if (run.folder / "experiment.json").exists():
        raise RunError(
            f"{run.folder} was made by Experiment.run. To go on with it, call Experiment.from_directory(folder, "
            "restore_policy=False).run(raise_error_on_dirname_collision=False)."
        )


def check_same(run: Run, settings: Settings) -> None:
    """Raises unless `run` can go on as the run of `settings`."""
    check_from_command(run)
    then = run.settings
    if changed := differences(then, settings):
        origin = (
            f" It began from {then.source or 'the defaults (--no-tuned)'}." if then.source != settings.source else ""
        )
        raise RunError(
            f"{run.folder} already holds a run with other settings: {'; '.join(changed)}.{origin} "
            "Put them back to go on with it, or choose a new folder."
        )
    if then.checkpoints and not settings.checkpoints and not run.is_finished:
        raise RunError(f"{run.folder} already holds a run with checkpoints. To go on, leave out --no-checkpoints.")


def check_unused(folder: Path) -> None:
    if os.path.isdir(folder):
        if (folder / SEEDS_FILE).exists():
            raise RunError(
                f"{folder} already holds several seeds. Add --seeds to go on with them, or choose a new folder."
            )
        if (folder / _SETTINGS).exists():
            raise RunError(f"{folder} already holds a run. Choose a new folder, or delete that one first.")
        if not all(map(_is_from_a_false_start, folder.iterdir())):
            raise RunError(f"{folder} is not empty, and a run needs a folder of its own, such as {folder / 'run'}.")
    elif os.path.lexists(folder):
        raise RunError(f"{folder} is a file, and a run needs a folder.")


def _is_from_a_false_start(entry: Path) -> bool:
    """What a process leaves that is killed before it has written the settings."""
    if entry.name in (_LOGS, _CHECKPOINTS, SEEDS_LOCK) and entry.is_dir():
        return all(inner.name == "lock" for inner in entry.iterdir())
    return entry.name.startswith((f".{_SETTINGS}.", f".{SEEDS_FILE}.")) and entry.suffix == ".tmp"


def _claim(folder: Path) -> bool:
    """Only one of several processes can make the same folder."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _numbered(settings: Settings) -> tuple[str, int]:
    from canter.log.logger import get_latest_run_id  # reading a run has no need of the logger's imports

    stem = re.sub(r"[^\w.-]+", "-", f"{settings.algorithm}_{settings.env.rpartition(':')[2]}")
    return stem, get_latest_run_id(RUNS, stem)


def latest_numbered(settings: Settings) -> Path:
    """The last folder under `runs` for this algorithm and environment. It may not exist."""
    return RUNS / "{}_{}".format(*_numbered(settings))


def claim_numbered(settings: Settings) -> Path:
    """Makes the next one."""
    RUNS.mkdir(exist_ok=True)
    stem, latest = _numbered(settings)
    return next(filter(_claim, (RUNS / f"{stem}_{number}" for number in itertools.count(latest + 1))))


def run_folder_of(path: Path) -> Path | None:
    """The run folder that `path` is, or is the model or the settings file of."""
    return folder if _is_run(folder := _meant_folder(path)) else None


def _meant_folder(path: Path) -> Path:
    return path.parent if path.name in (_MODEL, _BEST_MODEL, _SETTINGS) and not path.is_dir() else path


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run whose folder, model or settings file is `path`."""
    path = Path(path).expanduser()
    if _is_run(folder := _meant_folder(path)):
        return Run(folder, read_settings(folder / _SETTINGS))
    if (folder / SEEDS_FILE).is_file() and (inside := runs_in(folder)):
        raise RunError(f"{folder} holds several seeds. Name one of its runs, such as {inside[0]}.")
    if (folder / "configuration.yaml").is_file() and (folder / "run_logs").is_dir():
        raise RunError(f"{folder} is a run of `canter learn`. Name one brain's .onnx or .zip file in it.")
    if path.is_file() and folder == path:
        raise RunError(f"{path} is neither a run folder nor the {_MODEL} in one.")
    fault = f"{folder} is not a run folder: it has no {_SETTINGS}." if folder.is_dir() else f"There is no run {folder}."
    match = _nearest_run(folder)
    raise RunError(f"{fault} Did you mean {match}?" if match else fault)


def _is_run(folder: Path) -> bool:
    return os.path.isfile(folder / _SETTINGS)


def _nearest_run(typed: Path) -> Path | None:
    """The latest run inside `typed` or, failing that, the one with the nearest name beside it or under `runs`."""
    if inside := runs_in(typed):
        return max(inside, key=lambda folder: (folder / _SETTINGS).stat().st_mtime)
    if _is_run(typed.parent):
        return typed.parent
    by_name = {folder.name: folder for parent in (RUNS, typed.parent) for folder in runs_in(parent)}
    match = nearest(typed.name, by_name)
    return by_name[match] if match else None


def runs_in(parent: Path) -> list[Path]:
    try:
        return sorted(filter(_is_run, parent.iterdir()))
    except OSError:
        return []
