"""One display for all jobs: bars on a terminal or in a notebook, and a line now and then anywhere else."""

import contextlib
import sys
import time
from collections.abc import Hashable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from canter.experiment.launch.jobs import Progress
from canter.experiment.text import number, printable

SECONDS_A_LINE = 10.0
_SECONDS_A_FRAME = 0.25
_MOST_ROWS = 16
_MOST_IN_A_LINE = 4
_NAME_WIDTH = 32


@dataclass
class _Row:
    name: str
    progress: Progress | None = None

    @property
    def share(self) -> float:
        return min(max(self.progress.step / self.progress.total, 0), 1) if self.progress and self.progress.total else 0

    @property
    def steps(self) -> str:
        return f"{self.progress.step:,}/{max(self.progress.total, self.progress.step):,}" if self.progress else ""

    @property
    def score(self) -> str:
        return "" if self.progress is None or self.progress.score is None else f"return {number(self.progress.score)}"


class Display:
    """It draws only when it is called: a thread of its own would rule out a fork, and fight a job for the GIL."""

    def __init__(self, is_shown: bool, total: int | None = None) -> None:
        self.heading: str | None = None
        self._is_shown, self._total = is_shown, total or 0
        self._expected = self._ended = self._failed = 0
        self._rows: dict[Hashable, _Row] = {}
        self._live: Any = None
        self._began: float | None = None
        self._next_time = 0.0

    def expect_one(self) -> None:
        self._expected += 1

    def begin(self, key: Hashable, name: str) -> None:
        name = printable(name)
        half = _NAME_WIDTH // 2
        self._rows[key] = _Row(name if len(name) <= _NAME_WIDTH else f"{name[: half - 3]}...{name[-half:]}")

    def report(self, key: Hashable, progress: Progress) -> None:
        if key in self._rows:
            self._rows[key].progress = progress

    def drop(self, key: Hashable) -> None:
        self._rows.pop(key, None)

    def end(self, key: Hashable, failure: str | None) -> None:
        self.drop(key)
        self._ended += 1
        if failure is not None:
            self._failed += 1
            self.note(failure)

    def note(self, line: str) -> None:
        if not self._is_shown:
            return
        line = printable(" ".join(line.splitlines()))
        if self._live is None:
            _say(line)
        else:
            self._live.console.print(_text(line), soft_wrap=True)

    def refresh(self) -> None:
        """Draws, if that is due."""
        if not self._is_shown or (now := time.monotonic()) < self._next_time:
            return
        if self._began is None:
            self._began, self._live = now, _live_if_watched()
        elif self._live is None:
            _say(self._line())
        if self._live is not None:
            self._live.update(self._frame(), refresh=True)
        self._next_time = now + (SECONDS_A_LINE if self._live is None else _SECONDS_A_FRAME)

    def close(self) -> None:
        self._rows.clear()
        live, self._live = self._live, None
        if live is not None:
            try:
                live.update(self._frame(live.console.height, is_last=True))
            finally:
                live.stop()
        elif self._began is not None:
            _say(self._summary(is_last=True))
        self._is_shown = False

    def _share(self) -> float:
        return (self._ended + sum(row.share for row in self._rows.values())) / max(self._total, self._expected, 1)

    def _summary(self, is_last: bool = False) -> str:
        counts = f"{self._ended - self._failed:,}/{max(self._total, self._expected):,} done"
        counts += f", {self._failed:,} failed" if self._failed else ""
        elapsed, share = time.monotonic() - (self._began or 0), self._share()
        facts = [counts if self.heading is None else printable(self.heading), f"in {timedelta(seconds=round(elapsed))}"]
        if not is_last and 0.01 < share < 1 and (self._total or self.heading is None):
            facts.append(f"{timedelta(seconds=round(elapsed * (1 - share) / share))} left")
        return "  ".join(facts)

    def _line(self) -> str:
        rows = list(self._rows.values())
        parts = [f"{row.name} {row.share:.0%} {row.score}".rstrip() for row in rows[:_MOST_IN_A_LINE]]
        if len(rows) > _MOST_IN_A_LINE:
            parts.append(f"{len(rows) - _MOST_IN_A_LINE:,} more running")
        return " | ".join([self._summary(), *parts])

    def _frame(self, height: int | None = None, is_last: bool = False) -> Any:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Column, Table

        rows = list(self._rows.values())
        shown = rows[: max(min(_MOST_ROWS, (height or self._live.console.height) - 3), 0)]
        columns = Column(no_wrap=True), Column(ratio=1), Column(no_wrap=True, justify="right"), Column(no_wrap=True)
        table = Table.grid(*columns, padding=(0, 2), expand=True)
        for row in shown:
            table.add_row(
                _text(row.name), ProgressBar(1, row.share), _text(row.steps, "green"), _text(row.score, "bold")
            )
        if len(rows) > len(shown):
            table.add_row(_text(f"{len(rows) - len(shown):,} more running", "dim"))
        whole = Table.grid(Column(no_wrap=True), Column(ratio=1), padding=(0, 2), expand=True)
        whole.add_row(_text(self._summary(is_last), "cyan"), ProgressBar(1, self._share()))
        return Group(table, whole) if rows else whole


def _live_if_watched() -> Any:
    from rich.console import Console
    from rich.live import Live

    console = Console()
    if not (console.is_jupyter or (console.is_terminal and not console.is_dumb_terminal)):
        return None
    errors_on_screen = hasattr(sys.stderr, "isatty") and sys.stderr.isatty()
    live = Live(console=console, auto_refresh=False, redirect_stderr=errors_on_screen)
    live.start()
    return live


def _text(text: str, style: str = "") -> Any:
    """Unlike a string, it is never read as markup."""
    from rich.text import Text

    return Text(text, style)


def _say(line: str) -> None:
    write_to("stdout", f"{line}\n")


def write_to(stream_name: str, text: str) -> None:
    """A reader that has left, or an encoding that lacks a letter, is no reason to lose the jobs."""
    if (stream := getattr(sys, stream_name)) is not None:
        encoding = getattr(stream, "encoding", None) or "utf-8"
        with contextlib.suppress(OSError, ValueError):
            stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
            stream.flush()
