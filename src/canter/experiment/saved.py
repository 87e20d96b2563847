"""Finding a trained agent: in a run folder, in a model file alone, or on the Hugging Face Hub."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.experiment.errors import RunError, shown
from canter.experiment.folder import Run, open_run, run_folder_of
from canter.store.paths import path_for_loading

_HUB = "hf://"
_ON_HUB = re.compile(rf"{_HUB}(?P<repo>[\w.-]+/[\w.-]+)(?:@(?P<revision>[^/]+))?(?:/(?P<file>.+))?")


@dataclasses.dataclass(frozen=True)
class Saved:
    """Where an agent's files are. Nothing in them is trusted: they may have come from anyone."""

    place: str
    """As the user would type it."""
    model_file: Path
    run: Run | None = None
    chosen_env: str | None = None
    chosen_statistics: Path | None = None
    """To use in place of any that the model carries."""
    statistics_beside: Path | None = None
    """To use if the model carries none."""
    env_kwargs: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """To lay over the run's."""
    imports: Sequence[str] = ()

    @property
    def env(self) -> str | None:
        return self.chosen_env or (self.run.settings.env if self.run else None)


def find_saved(
    place: str,
    env: str | None = None,
    statistics: Path | None = None,
    *,
    best: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    imports: Sequence[str] | None = None,
) -> Saved:
    """The agent at `place`, with the environment and statistics that the user has chosen for it, if any.

    :param best: take a run's best model in evaluation, and not its last.
    """
    if statistics is not None and not (statistics := statistics.expanduser()).is_file():
        raise RunError(f"There is no file of statistics {statistics}.")
    found = _on_hub(place) if place.startswith(_HUB) else _on_disk(Path(place).expanduser(), best)
    if best and found.run is None:
        raise RunError(f"--best is for a run folder, and {place} is one model.")
    chosen: dict[str, Any] = {"env_kwargs": env_kwargs or {}, "imports": imports or ()}
    return dataclasses.replace(found, chosen_env=env, chosen_statistics=statistics, **chosen)


def _on_disk(path: Path, best: bool) -> Saved:
    file = Path(str(path_for_loading(path)))
    if run_folder_of(path) is None and file.is_file():
        return Saved(str(file), file)
    run = open_run(path)
    if best or (path.name == run.best_model_file.name and not path.is_dir()):
        if not run.best_model_file.is_file():
            cause = "it has not been evaluated yet, or was trained with --eval-every 0"
            raise RunError(f"{run.folder} has no {run.best_model_file.name}: {cause}.")
        return Saved(str(run.folder), run.best_model_file, run)  # which carries the statistics of its own moment
    is_named = path.name == run.model_file.name and path.is_file()
    if not (run.is_finished or is_named) and (checkpoint := _later_checkpoint(run)):
        return Saved(str(run.folder), checkpoint, run)
    beside = run.statistics_file if run.settings.normalize else None
    return Saved(str(run.folder), run.model_file, run, statistics_beside=beside)


def _later_checkpoint(run: Run) -> Path | None:
    """A run that was stopped has a model file, which is out of date if the run has gone on since."""
    if not run.checkpoints.is_dir():
        return None
    from canter.training.resume import newest_checkpoint

    newest = newest_checkpoint(run.checkpoints)
    is_later = newest is not None and (not run.model_file.is_file() or steps_in(newest) > steps_in(run.model_file))
    return newest if is_later else None


def steps_in(model_file: Path) -> int:
    """How many steps a model has trained for; 0 if the file cannot be read, which loading it then explains."""
    from canter.store.archive import open_archive

    try:
        with open_archive(model_file, "model") as archive:
            return int(archive.read("num_timesteps"))
    except (OSError, ValueError, LookupError, TypeError):
        return 0


def _on_hub(place: str) -> Saved:
    if not (match := _ON_HUB.fullmatch(place.rstrip("/"))):
        raise RunError(f"A model on the Hub is {_HUB}OWNER/NAME[@REVISION][/FILE], and not {shown(place)}.")
    from canter.training.sharing import download

    try:
        model_file, statistics = download(match["repo"], match["file"], match["revision"])
    except ImportError:
        raise
    except Exception as error:
        raise RunError(f"Cannot download {place}: {error}") from error
    return Saved(place, model_file, statistics_beside=statistics)
