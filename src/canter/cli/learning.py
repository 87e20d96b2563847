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

from canter.cli.output import number, say
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run
from canter.experiment.training import save_model
from canter.log.writers import Exclusions, KVWriter
from canter.training.callbacks import BaseCallback, CallbackList, ProgressBarCallback

SECONDS_A_LINE = 10.0


class Outcome(NamedTuple):
    seconds: float
    stopped_by: signal.Signals | None


def learn_and_save(run: Run, model: Any) -> Outcome:
    callbacks = CallbackList([ProgressBarCallback()])
    if not sys.stdout.isatty():
        model.logger.output_formats.append(_ProgressLines(run.settings.steps))
    stop = _Stop(model, callbacks)
    with contextlib.closing(model.env), contextlib.closing(model.logger), stop.on_signals():
        start = time.perf_counter()
        try:
            model.learn(run.settings.steps, callbacks)
        except KeyboardInterrupt:
            stop.signal = stop.signal or signal.SIGINT
        except Exception as error:
            raise _failure(run, model, error) from error
        finally:  # also when the bar exits because its reader has gone, as `tee` does on Ctrl-C
            stop.is_saving = True
            seconds = time.perf_counter() - start
            save_model(run, model)
        model.dump_logs()  # the last update's statistics are otherwise never written
    return Outcome(seconds, stop.signal)


def _failure(run: Run, model: Any, error: Exception) -> RunError:
    report = run.logs / "error.txt"
    report.write_text(traceback.format_exc(), encoding="utf-8")
    return RunError(
        f"Training failed at step {model.num_timesteps:,}: {type(error).__name__}: {described(error)}. "
        f"The model is saved as it was then, and the traceback is in {report}"
    )


class _Stop(BaseCallback):
    """Ends training between two steps, where the weights are whole. A second signal does not wait for that.

    It joins the callbacks only once a signal has come: with any callback but the bar, every step checks the guards.
    """

    def __init__(self, model: Any, callbacks: CallbackList) -> None:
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
        if self.signal is not None:
            self.is_saving = True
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
