"""The progress bar."""

from __future__ import annotations

import math
import sys
from datetime import timedelta
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from canter.distributed import rank
from canter.training.callbacks.base import BaseCallback

if TYPE_CHECKING:
    from rich.live import Live
    from rich.table import Table

# A frame costs about a millisecond. It is drawn from `_on_step`: a drawing thread would fight training for the GIL.
_SECONDS_A_FRAME = 0.25


class ProgressBarCallback(BaseCallback):
    """Shows steps done, the mean return of recent episodes, steps a second and time left.

    What is printed meanwhile appears above the bar. When the output is not a terminal, only the last state is written.
    """

    _reads_locals = False

    def __init__(self) -> None:
        super().__init__()
        self._live: Live | None = None
        self._next_frame = math.inf
        self._start_time = 0.0
        self._start_step = 0
        self._total = 0

    def on_training_aborted(self) -> None:
        self._stop()

    def _on_training_start(self) -> None:
        from rich.console import Console
        from rich.live import Live

        self._stop()
        self._start_time, self._start_step = monotonic(), self.model.num_timesteps
        last_step = getattr(self.model, "_total_timesteps", None)
        self._total = int(self.locals["total_timesteps"] if last_step is None else last_step) - self._start_step
        if rank():
            return
        console = Console()
        # Redirected warnings would go to the bar's stream, which is right only if they were bound for the screen.
        errors_on_screen = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
        self._live = Live(self._frame(), console=console, auto_refresh=False, redirect_stderr=errors_on_screen)
        self._live.start(refresh=True)
        if console.is_terminal or console.is_jupyter:
            self._next_frame = self._start_time + _SECONDS_A_FRAME

    def _on_step(self) -> bool:
        if monotonic() >= self._next_frame and self._live is not None:
            self._live.update(self._frame(), refresh=True)
            self._next_frame = monotonic() + _SECONDS_A_FRAME
        return True

    def _on_training_end(self) -> None:
        self._stop()

    def _capture_state(self, folder: Path) -> dict[str, float]:
        return {"seconds": monotonic() - self._start_time, "first": self._start_step, "total": self._total}

    def _restore_state(self, state: dict[str, float], folder: Path) -> None:
        self._start_time = monotonic() - state["seconds"]
        self._start_step, self._total = int(state["first"]), int(state["total"])
        if self._live is not None:
            self._live.update(self._frame(), refresh=True)

    def _stop(self) -> None:
        live, self._live, self._next_frame = self._live, None, math.inf
        if live is None:
            return
        try:
            live.update(self._frame(finished=True))
        finally:
            live.stop()
        if not (live.console.is_terminal or live.console.is_jupyter):
            live.console.line()  # rich ends the last frame's line only on a terminal

    def _frame(self, finished: bool = False) -> Table:
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table
        from rich.text import Text

        done, elapsed = self.model.num_timesteps - self._start_step, monotonic() - self._start_time
        total = max(self._total, done)  # the last rollout may run past what was asked for
        facts = [(f"{done:,}/{total:,}", "green")]
        if returns := [float(episode["r"]) for episode in getattr(self.model, "ep_info_buffer", None) or ()]:
            mean = sum(returns) / len(returns)
            facts.append((f"return {mean:,.0f}" if abs(mean) >= 100 else f"return {mean:.3g}", "bold"))
        if done > 0 and elapsed > 0:
            speed = done / elapsed
            facts.append((f"{speed:,.0f} steps/s" if speed >= 10 else f"{speed:.2g} steps/s", "magenta"))
            clock = timedelta(seconds=round(elapsed if finished else (total - done) / speed))
            facts.append((f"in {clock}" if finished else f"{clock} left", "cyan"))
        row = Table.grid(Column(ratio=1), Column(no_wrap=True), padding=(0, 1), expand=True)
        row.add_row(ProgressBar(max(total, 1), done), Text("  ").join(Text(*fact) for fact in facts))
        return row
