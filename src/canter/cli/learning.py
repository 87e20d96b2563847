"""Training in the foreground: showing progress, stopping on a signal, and saving however it ends."""

import contextlib
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

from canter.cli.output import for_shell, number, say
from canter.experiment.environments import names_a_module
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run
from canter.experiment.training import save_model
from canter.log.writers import Exclusions, KVWriter
from canter.store.atomic import atomic_write
from canter.store.errors import ArchiveError
from canter.training.callbacks import BaseCallback, CallbackList, ProgressBarCallback
from canter.training.resume import ResumeError, newest_checkpoint

SECONDS_A_LINE = 10.0


class Outcome(NamedTuple):
    seconds: float
    stopped_by: signal.Signals | None


def learn_and_save(run: Run, model: Any, first_step: int = 0) -> Outcome:
    """`first_step` is that of the checkpoint which the run goes on from."""
    settings = run.settings
    options = {"checkpoint_dir": run.checkpoints, "checkpoint_every": settings.checkpoint_every}
    callbacks = CallbackList([ProgressBarCallback()])
    if not sys.stdout.isatty():
        model.logger.output_formats.append(_ProgressLines(run.settings.steps))
    stop = _Stop(model, None if settings.checkpoints else callbacks)
    with contextlib.closing(model.env), contextlib.closing(model.logger), stop.on_signals():
        start, is_complete = time.time_ns(), False
        try:
            model.learn(settings.steps, callbacks, **options if settings.checkpoints else {})
            is_complete = stop.signal is None
        except KeyboardInterrupt:
            stop.signal = stop.signal or signal.SIGINT
        except Exception as error:
            if isinstance(error, ResumeError | ArchiveError) and not model.num_timesteps:
                raise RunError(str(error)) from error
            raise _failure(run, model, error, _has_news(model, first_step)) from error
        finally:  # also when the bar exits because its reader has gone, as `tee` does on Ctrl-C
            stop.is_saving = True
            seconds = max(time.time_ns() - (model.start_time or start), 1) / 1e9  # over all of the run's processes
            if is_complete or _has_news(model, first_step):
                save_model(run, model)
        if is_complete or _has_news(model, first_step):
            model.dump_logs()  # the last update's statistics are otherwise never written
        if is_complete:
            with atomic_write(run.finished_file) as file:
                file.write(f"{model.num_timesteps} steps\n".encode())
    return Outcome(seconds, None if is_complete else stop.signal)


def _has_news(model: Any, first_step: int) -> bool:
    """A model that has not got past its checkpoint may be half restored, and must not replace the one that is saved."""
    return model.num_timesteps > first_step


def _failure(run: Run, model: Any, error: Exception, is_saved: bool) -> RunError:
    report = run.logs / "error.txt"
    sentences = [f"Training failed at step {model.num_timesteps:,}: {type(error).__name__}: {described(error)}."]
    if is_saved:
        sentences.append("The model is saved as it was then.")
    if newest_checkpoint(run.checkpoints):
        sentences.append(f"Once that is put right, `{resume_command(run)}` goes on from the last checkpoint.")
    with contextlib.suppress(OSError):  # the disk may be full, and that is then the error to tell of
        report.write_text(traceback.format_exc(), encoding="utf-8")
        sentences.append(f"The traceback is in {report}")
    return RunError(" ".join(sentences))


def resume_command(run: Run) -> str:
    return f"canter resume {for_shell(run.folder)}" + (" --trust" if names_a_module(run.settings.env) else "")


class _Stop(BaseCallback):
    """Ends training between two steps, where the weights are whole. A second signal does not wait for that.

    It joins the callbacks only once a signal has come: with any callback but the bar, every step checks the guards.
    With no `callbacks`, the run has checkpoints: `learn` then does the waiting, and hands the signal on afterwards.
    """

    def __init__(self, model: Any, callbacks: CallbackList | None) -> None:
        super().__init__()
        self.init_callback(model)
        self.signal: signal.Signals | None = None
        self.is_saving = False
        self._callbacks = callbacks

    def _on_step(self) -> bool:
        return False

    def _handle(self, number: int, _: Any) -> None:
        if self.is_saving:
            return
        if self.signal is not None or self._callbacks is None:
            self.signal, self.is_saving = self.signal or signal.Signals(number), True
            raise KeyboardInterrupt
        self.signal = signal.Signals(number)
        self._callbacks.callbacks.append(self)

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                for kind in (signal.SIGINT, signal.SIGTERM):
                    restore.callback(signal.signal, kind, signal.signal(kind, self._handle))
            yield


class _ProgressLines(KVWriter):
    """What the bar shows, as a line now and then, for output that goes to a file or a pipe."""

    _not_state = ("_last",)

    def __init__(self, total: int) -> None:
        self._total, self._last = total, time.monotonic()

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        if time.monotonic() - self._last < SECONDS_A_LINE:
            return
        self._last, speed = time.monotonic(), max(key_values["time/fps"], 1)
        facts = [f"{step:,}/{max(self._total, step):,}"]
        if "rollout/ep_rew_mean" in key_values:
            facts.append(f"return {number(key_values['rollout/ep_rew_mean'])}")
        left = timedelta(seconds=round(max(self._total - step, 0) / speed))
        with contextlib.suppress(BrokenPipeError):  # a reader that has left is no reason to lose the run
            say("  ".join([*facts, f"{speed:,} steps/s", f"{left} left"]))

    def close(self) -> None:
        """Standard output stays open."""
