"""Training a run folder to its end, in the foreground or as a launcher's job."""

import contextlib
import dataclasses
import math
import shutil
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from canter.experiment.errors import RunError, described
from canter.experiment.evaluating import Evaluating, Evaluation, logged_evaluation
from canter.experiment.folder import (
    Run,
    check_from_command,
    check_same,
    create_run,
    open_run,
    run_folder_of,
    sole_writer,
)
from canter.experiment.launch.jobs import Link, Progress
from canter.experiment.saved import steps_in
from canter.experiment.settings import Settings, check_trusted
from canter.experiment.training import build_callbacks, build_model, save_model
from canter.log.reading import read_rows
from canter.log.reading.rows import MODEL_STEP
from canter.log.writers import Exclusions, KVWriter
from canter.store.errors import ArchiveError
from canter.training.interludes import Interlude
from canter.training.resume import ResumeError, newest_checkpoint

_RETURN = "rollout/ep_rew_mean"


class RunResult(NamedTuple):
    seed: int
    steps: int
    training_return: float | None
    """The mean of the last episodes of training."""
    last: Evaluation | None
    """The evaluation at `steps`."""
    best: Evaluation | None


def result_of(run: Run) -> RunResult:
    """What the run's log says of it so far."""
    steps, training_return, last, best = 0, None, None, None
    for values, _ in read_rows(run.progress_file) if run.progress_file.is_file() else ():
        steps, training_return = values.get(MODEL_STEP, steps), values.get(_RETURN, training_return)
        if evaluation := logged_evaluation(steps, values):
            last = evaluation
            best = evaluation if evaluation.mean > (best.mean if best else -math.inf) else best
    return RunResult(run.settings.seed, steps, training_return, last if last and last.step == steps else None, best)


def learn_run(run: Run, model: Any, callbacks: Sequence[Any]) -> None:
    options = {"checkpoint_dir": run.checkpoints, "checkpoint_every": run.settings.checkpoint_every}
    model.learn(run.settings.steps, callbacks, **options if run.settings.checkpoints else {})


class Training:
    """One process's turn at a run. `training` makes one.

    Attributes:
        is_resumed: It goes on from a checkpoint, which is that of `first_step`.
        is_stopped: To be set by whoever has a callback end training before its time.
        is_saving: The files are being written, and a signal should wait.
        seconds: Of training, over all of the run's processes.
    """

    def __init__(self, run: Run, trust: bool, checkpoint: Path | None) -> None:
        self.run, self.model = run, build_model(run, trust=trust)
        self.is_resumed, self.first_step = checkpoint is not None, steps_in(checkpoint) if checkpoint else 0
        self.is_stopped = self.is_saving = False
        self.seconds = 0.0
        self._trust = trust

    def learn(self, callbacks: Sequence[Any], resume_command: str | None = None) -> None:
        """Saves the model however it ends. Ctrl-C and `SystemExit` pass through, and other errors are `RunError`."""
        model, start, is_complete, has_failed = self.model, time.time_ns(), False, False
        try:
            self._learn(callbacks)
            is_complete = not self.is_stopped
        except Exception as error:
            has_failed = True
            if isinstance(error, ResumeError | ArchiveError) and not model.num_timesteps:
                raise RunError(str(error)) from error
            raise self._failure(error, resume_command) from error
        finally:  # also when a progress bar exits because its reader has gone, as `tee` does on Ctrl-C
            self.is_saving = True
            self.seconds = max(time.time_ns() - (model.start_time or start), 1) / 1e9
            if is_complete or self._has_news():
                save_model(self.run, model)
                if not has_failed:
                    model.dump_logs()  # the last update's statistics are otherwise never written
        if is_complete:
            self.run.error_file.unlink(missing_ok=True)
            self.run.mark_finished(model.num_timesteps)

    def _learn(self, callbacks: Sequence[Any]) -> None:
        settings = self.run.settings
        evaluating = [Evaluating(self.run, self._trust)] if settings.eval_every else []
        everything = [*callbacks, *build_callbacks(settings, trust=self._trust), *evaluating]
        learn_run(self.run, self.model, everything)
        if evaluating and not self.is_stopped:
            evaluating[0].conclude()

    def _has_news(self) -> bool:
        """A model that is not past its checkpoint may be half restored, and must not replace the one that is saved."""
        return self.model.num_timesteps > self.first_step

    def _failure(self, error: Exception, resume_command: str | None) -> RunError:
        step, report = self.model.num_timesteps, self.run.error_file
        sentences = [f"Training failed at step {step:,}: {type(error).__name__}: {described(error)}."]
        if self._has_news():
            sentences.append("The model is saved as it was then.")
        if newest_checkpoint(self.run.checkpoints):
            sentences.append(f"Once that is put right, `{resume_command}` goes on from the last checkpoint.")
        with contextlib.suppress(OSError):  # the disk may be full, and that is then the error to tell of
            report.write_text(traceback.format_exc(), encoding="utf-8")
            sentences.append(f"The traceback is in {report}")
        return RunError(" ".join(sentences) if resume_command else sentences[0])


@contextlib.contextmanager
def training(run: Run, *, trust: bool = False, may_restart: bool = False) -> Iterator[Training]:
    """Holds the run's folder, and builds its model.

    :param may_restart: begin again a run that was made without checkpoints and did not finish.
    """
    check_from_command(run)
    with sole_writer(run.folder):
        if run.is_finished:
            raise RunError(f"Another process has just finished {run.folder}.")
        newest = newest_checkpoint(run.checkpoints) if run.settings.checkpoints else None
        if may_restart and not run.settings.checkpoints:
            _clear(run)
        if newest is None and run.progress_file.is_file() and run.progress_file.stat().st_size:
            cause = "they have been deleted" if run.settings.checkpoints else "it was made without them"
            raise RunError(
                f"{run.folder} already holds a run, and no checkpoint to go on from: {cause}. "
                "Choose a new folder, or delete that one first."
            )
        turn = Training(run, trust, newest)
        with contextlib.closing(turn.model.env), contextlib.closing(turn.model.logger):
            yield turn


def _clear(run: Run) -> None:
    for file in (run.model_file, run.statistics_file, run.best_model_file):
        file.unlink(missing_ok=True)
    if run.logs.is_dir():
        shutil.rmtree(run.logs)
    run.logs.mkdir()


class Reporting(KVWriter):
    """Tells of each row that the model logs. Unlike a callback, that costs nothing on the steps in between."""

    _not_state = ("_total", "_report")

    def __init__(self, total: int, report: Callable[[Progress, float], None]) -> None:
        """`report` also gets the steps a second."""
        self._total, self._report = total, report

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if "time/fps" in key_values:
            self._report(Progress(step, max(self._total, step), key_values.get(_RETURN)), key_values["time/fps"])


class _Announcing(Interlude):
    _not_state = ("_link",)

    def __init__(self, link: Link) -> None:
        super().__init__(None)
        self._link = link

    def _on_checkpoint(self, path: Path) -> None:
        self._link.saved()


@dataclasses.dataclass(frozen=True)
class RunJob:
    """A `Job` that trains a run folder, or finishes it, and prints nothing.

    :param trust: let the settings import modules and run code.
    """

    settings: Settings
    folder: Path
    trust: bool = False

    @property
    def name(self) -> str:
        return self.folder.name

    def run(self, folder: Path | None, link: Link) -> RunResult:
        folder = folder or self.folder
        check_trusted(self.settings, self.folder, self.trust)
        if run_folder_of(folder):
            check_same(open_run(folder), self.settings)
            run = Run(folder, self.settings)
        else:
            run = create_run(self.settings, folder)
        if not run.is_finished:
            with training(run, trust=self.trust, may_restart=True) as turn:
                total = self.settings.steps
                link.report(Progress(turn.first_step, max(total, turn.first_step)))
                turn.model.logger.output_formats.append(Reporting(total, lambda progress, _: link.report(progress)))
                turn.learn([_Announcing(link)])
        return result_of(run)
