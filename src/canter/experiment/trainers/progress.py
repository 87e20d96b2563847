"""A bar for each epoch, drawn between iterations."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from canter.training.interludes import Interlude
from canter.training.reporting import safe_mean

_SECONDS_A_FRAME = 0.25


class EpochBar(Interlude):
    """It asks for its next turn by the speed so far. No result depends on where the turns fall."""

    def __init__(self) -> None:
        super().__init__(None)
        self._bar: Any = None

    @contextlib.contextmanager
    def showing(self, epoch: int, first_step: int, steps: int) -> Iterator[None]:
        """When the output is not a terminal, only the last state is written."""
        from rich import progress

        bar = progress.Progress(
            progress.TextColumn(f"Epoch #{epoch}"),
            progress.BarColumn(None),
            progress.TextColumn("{task.fields[facts]}"),
            auto_refresh=False,
            redirect_stderr=hasattr(sys.stderr, "isatty") and sys.stderr.isatty(),
            console=progress.Console(),
            expand=True,
        )
        self._bar, self._task, self._first_step, self._steps = bar, bar.add_task("", facts=""), first_step, steps
        self._since = time.monotonic(), self.model.num_timesteps
        self.due_step = self.model.num_timesteps + 1 if bar.console.is_terminal or bar.console.is_jupyter else math.inf
        self.model._runtime.interlude_step = min(self.model._runtime.interlude_step, self.due_step)
        self._draw()
        with bar:
            try:
                yield
            finally:
                self._draw()
                self._bar, self.due_step = None, math.inf

    def on_interlude(self) -> None:
        steps = self.model.num_timesteps - self._since[1]
        self.due_step = self.model.num_timesteps + min(self._draw() * _SECONDS_A_FRAME, 4 * steps)
        self._bar.refresh()

    def _draw(self) -> float:
        """Returns the steps a second."""
        step, (began, first) = self.model.num_timesteps, self._since
        done, speed = step - self._first_step, (step - first) / max(time.monotonic() - began, 1e-9)
        facts = [f"{done:,}/{max(self._steps, done):,}"]
        if episodes := self.model.ep_info_buffer:
            facts.append(f"return {safe_mean([episode['r'] for episode in episodes]):.4g}")
        facts.append(f"{speed:,.0f} steps/s")
        self._bar.update(self._task, completed=done, total=max(self._steps, done), facts="  ".join(facts))
        return speed

    def _capture_state(self, folder: Path) -> None:
        """The next process draws its own."""

    def _restore_state(self, state: None, folder: Path) -> None:
        pass
