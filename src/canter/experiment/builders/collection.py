"""Experiments as a launcher's jobs, and several of them run together."""

import copy
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from canter.experiment.builders import files
from canter.experiment.builders.experiment import Experiment, Origin
from canter.experiment.builders.parts import require_kind
from canter.experiment.builders.seeding import overlap
from canter.experiment.errors import RunError
from canter.experiment.launch import Link, make_launcher
from canter.experiment.trainers import InfoStats


@dataclass(frozen=True, eq=False)
class ExperimentJob:
    """Starts the experiment, goes on with it, or reads its result, by what its folder holds."""

    experiment: Experiment
    folder: Path | None
    origin: Origin | None
    """None if `runner` is to do all the work, wherever it likes."""
    runner: Callable[[Experiment], Any] | None = None

    @classmethod
    def of(cls, experiment: Experiment) -> "ExperimentJob":
        experiment, folder = experiment._prepared(None, must_be_new=False)
        return cls(experiment, folder and folder.absolute(), experiment._origin())

    @property
    def name(self) -> str:
        return self.experiment.name

    def stored_result(self, folder: Path | None) -> InfoStats | None:
        run = files.finished_run(folder) if folder is not None and files.holds(folder, self.experiment) else None
        return None if run is None else files.stored_result(run)

    def run(self, folder: Path | None, link: Link) -> Any:
        experiment = copy.deepcopy(self.experiment)  # as in a worker: callbacks keep notes in their attributes
        if self.runner is not None:
            return self.runner(experiment)
        if (stored := self.stored_result(folder)) is not None:
            return stored
        assert self.origin is not None
        result = experiment._run_in(folder, self.origin, link, None)
        result.world.close()
        return result.trainer_result


@dataclass(frozen=True)
class FailedExperiment:
    """Takes the place of a result. It is false, and asking it for a statistic repeats the error."""

    name: str
    error: str
    traceback: str | None = None

    def __bool__(self) -> bool:
        return False

    def __getattr__(self, attribute: str) -> Any:
        known = vars(self)
        raise AttributeError(f"{known.get('name')} has no {attribute}, because it failed: {known.get('error')}")


class ExperimentCollection:
    def __init__(self, experiments: Iterable[Experiment]) -> None:
        self.experiments = [require_kind("each experiment", one, Experiment) for one in experiments]

    def __len__(self) -> int:
        return len(self.experiments)

    def __iter__(self) -> Iterator[Experiment]:
        return iter(self.experiments)

    def run(self, launcher: Any = "local", *, show_progress: bool = True) -> list[InfoStats | FailedExperiment | None]:
        """Does what is still missing of each experiment, and returns the trainers' results in the same order.

        :param launcher: "sequential", "local" or "ray", or a launcher, as from `make_launcher("local", workers=4)`.
        :return: with a `FailedExperiment` for each that failed, which stops no other.
        """
        launcher = make_launcher(launcher)
        self._check_apart()
        results: list[Any] = [None] * len(self)
        jobs: dict[int, ExperimentJob] = {}
        for index, experiment in enumerate(self):
            try:
                runner = launcher.experiment_runner
                job = ExperimentJob.of(experiment) if runner is None else ExperimentJob(experiment, None, None, runner)
                results[index] = job.stored_result(job.folder)
            except (ValueError, OSError) as error:
                results[index] = FailedExperiment(experiment.name, str(error))
            if results[index] is None:
                jobs[index] = job
        for index, outcome in zip(jobs, launcher.run(jobs.values(), show_progress=show_progress)):
            failure = outcome.error and FailedExperiment(outcome.job.name, outcome.error, outcome.traceback)
            results[index] = outcome.result if failure is None else failure
        if failed := [result for result in results if isinstance(result, FailedExperiment)]:
            causes = "".join(f"\n{one.name}: {one.error}" for one in failed)
            warnings.warn(f"{len(failed)} of {len(results)} experiments failed.{causes}", stacklevel=2)
        return results

    def _check_apart(self) -> None:
        """Different settings may well be tried on the same seeds. Runs of the same settings must not be."""
        folders: set[Path] = set()
        alike: dict[str, list[Experiment]] = {}
        for experiment in self:
            experiment.check()
            if (folder := experiment.folder()) is not None:
                if folder.resolve() in folders:
                    raise RunError(f"Two experiments would run in {folder}. Give each a name of its own.")
                folders.add(folder.resolve())
            settings = files.settings_in(experiment.describe().tree)
            others = alike.setdefault(repr([item for item in settings.items() if not item[0].endswith("seed")]), [])
            if twin := next((other for other in others if _share_a_seed(other, experiment)), None):
                warnings.warn(
                    f"{twin.name} and {experiment.name} have the same settings and share a seed, so they are not "
                    "independent runs. build_seeded_collection keeps every seed apart.",
                    stacklevel=3,
                )
            others.append(experiment)


def _share_a_seed(first: Experiment, second: Experiment) -> bool:
    ours, theirs = first.seeds, second.seeds
    return first.config.seed == second.config.seed or any(overlap(one, other) for one in ours for other in theirs)
