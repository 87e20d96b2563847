"""Training in the foreground: showing progress, stopping on a signal, and saying how it went."""

import contextlib
import signal
import statistics
import sys
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import typer

from canter.cli.output import counted, for_shell, number, say, say_facts
from canter.cli.plot import draw_after_training
from canter.cli.ranks import announce
from canter.distributed import world_size
from canter.experiment.folder import Run
from canter.experiment.launch.jobs import Progress
from canter.experiment.running import Reporting, Training, result_of, training
from canter.experiment.settings import needs_trust
from canter.training.callbacks import BaseCallback, CallbackList, ProgressBarCallback

SECONDS_A_LINE = 10.0


def go_on_with(run: Run, trust: bool) -> None:
    """Trains a run to its end, from its newest checkpoint if it has one."""
    settings = run.settings
    place = for_shell(run.folder) + (" --trust" if needs_trust(settings) else "")
    with training(run, trust=trust) as turn:
        announce(run, trust)
        say(
            f"{'Resuming' if turn.is_resumed else 'Training'} {type(turn.model).__name__} "
            f"({settings.options.get('policy')}) on {settings.env} for {counted(settings.steps, 'step')}, "
            f"with seed {settings.seed}" + (f", from step {turn.first_step:,}." if turn.first_step else ".")
        )
        if world_size() > 1:
            say(f"{world_size()} ranks share the steps, with {counted(settings.n_envs, 'environment')} each.")
        if settings.source:
            say(f"Using {settings.source}.")
        stopped_by = _learn(turn, f"canter resume {place}")
        _summarise(turn, stopped_by)
        draw_after_training([run], run.curve_file)
    say("Next:")
    if stopped_by is not None and settings.checkpoints:
        say(f"  canter resume {place}")
    best = ["eval {} --best"] if run.best_model_file.is_file() else []
    for command in ("eval {}", *best, "play {}", "play {} --video agent.mp4"):
        say(f"  canter {command.format(place)}")
    if stopped_by is not None:
        raise typer.Exit(128 + stopped_by)


def _learn(turn: Training, resume_command: str) -> signal.Signals | None:
    """Returns the signal that stopped it, if one did."""
    settings, bar = turn.run.settings, CallbackList([ProgressBarCallback()])
    if not sys.stdout.isatty():
        turn.model.logger.output_formats.append(Reporting(settings.steps, _ProgressLines().show))
    stop = _Stop(turn, None if settings.checkpoints else bar)
    with stop.on_signals(), contextlib.suppress(KeyboardInterrupt):
        turn.learn([bar], resume_command)
    return None if turn.run.is_finished else stop.signal or signal.SIGINT


def _summarise(turn: Training, stopped_by: signal.Signals | None) -> None:
    model = turn.model
    steps = counted(model.num_timesteps, "step")
    if stopped_by is None:
        say(f"Finished after {steps}.")
    else:
        say(f"Stopped by {stopped_by.name} after {steps}. What has been learned is saved.")
    returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()]
    mean = returns and f"{number(statistics.fmean(returns))}, the mean of the last {counted(len(returns), 'episode')}"
    say_facts(
        {
            "return": mean or "no episode has ended yet",
            **_test_facts(turn.run),
            "speed": f"{model.num_timesteps / turn.seconds:,.0f} steps/s, for {turn.seconds:,.1f} s",
            "back end": _back_end(model),
            "folder": str(turn.run.folder),
        }
    )


def _test_facts(run: Run) -> dict[str, str]:
    if not run.settings.eval_every:
        return {}
    result, facts = result_of(run), {}
    if last := result.last:
        facts["test"] = (
            f"{number(last.mean)} +/- {number(last.std)}, in {counted(run.settings.eval_episodes, 'episode')}"
        )
        facts["test"] += f" ({last.cut_short} cut short)" if last.cut_short else ""
    if best := result.best:
        facts["best"] = f"{number(best.mean)} in test, at step {best.step:,}"
    return facts


def _back_end(model: Any) -> str:
    pieces = model.backend_report().pieces
    eager = {name: piece.detail for name, piece in pieces.items() if piece.backend == "eager"}
    if not eager:
        return f"replay, on {model.device}" if pieces else "nothing has run"
    reasons = "; ".join(dict.fromkeys(eager.values()))
    which = "eager" if len(eager) == len(pieces) else f"replay, but eager for {', '.join(eager)}"
    return f"{which}, on {model.device} ({reasons})"


class _Stop(BaseCallback):
    """Ends training between two steps, where the weights are whole. A second signal does not wait for that.

    It joins the callbacks only once a signal has come: with any callback but the bar, every step checks the guards.
    With no `callbacks`, the run has checkpoints: `learn` then does the waiting, and hands the signal on afterwards.
    """

    def __init__(self, turn: Training, callbacks: CallbackList | None) -> None:
        super().__init__()
        self.init_callback(turn.model)
        self.signal: signal.Signals | None = None
        self._turn, self._callbacks = turn, callbacks

    def _on_step(self) -> bool:
        self._turn.is_stopped = True
        return False

    def _handle(self, number: int, _: Any) -> None:
        if self._turn.is_saving:
            return
        if self.signal is not None or self._callbacks is None:
            self.signal, self._turn.is_saving = self.signal or signal.Signals(number), True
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


class _ProgressLines:
    """What the bar shows, as a line now and then, for output that goes to a file or a pipe."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def show(self, progress: Progress, speed: float) -> None:
        if time.monotonic() - self._last < SECONDS_A_LINE:
            return
        self._last, speed = time.monotonic(), max(speed, 1)
        facts = [f"{progress.step:,}/{progress.total:,}"]
        if progress.score is not None:
            facts.append(f"return {number(progress.score)}")
        left = timedelta(seconds=round((progress.total - progress.step) / speed))
        with contextlib.suppress(BrokenPipeError):  # a reader that has left is no reason to lose the run
            say("  ".join([*facts, f"{speed:,} steps/s", f"{left} left"]))
