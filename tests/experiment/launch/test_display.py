import io
import re
import sys

import pytest

from canter.experiment.errors import RunError
from canter.experiment.launch import Progress, SequentialLauncher, display
from canter.experiment.launch.display import Display
from tests.experiment.launch.jobs import Call

NAME = "[red]a\x1b[2J\n:smile:"


def crowded(running=60):
    shown = Display(True)
    for index in range(100):
        shown.expect_one()
        if index < running + 2:
            shown.begin(index, NAME if index == 2 else f"seed-{index}")
            shown.report(index, Progress(500, 2000, 123.456))
    shown.end(0, None)
    return shown


def test_a_pipe_gets_a_short_line_now_and_then(capsys, monkeypatch):
    monkeypatch.setattr(display.time, "monotonic", lambda: now)
    shown, now = crowded(), 0
    shown.end(1, "seed-1 failed. [/oops]")
    for now in range(25):  # noqa: B007
        shown.refresh()
    shown.close()
    failure, first, second, last = capsys.readouterr().out.splitlines()
    assert failure == "seed-1 failed. [/oops]"
    assert first.startswith(r"1/100 done, 1 failed  in 0:00:10  0:00:49 left | [red]a\x1b[2J\n:smile: 25% return 123.5")
    assert second.endswith("seed-5 25% return 123.5 | 56 more running")
    assert last == "1/100 done, 1 failed  in 0:00:24"


def test_a_terminal_gets_bars_that_fit_it(capsys, monkeypatch):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "LINES": "10", "COLUMNS": "100"}.items():
        monkeypatch.setenv(name, value)
    shown = crowded()
    shown.heading = "12/50 [trials]"
    shown.refresh()
    frame = capsys.readouterr().out
    shown.end(1, "seed-1 failed. [/oops]")
    shown.close()
    lines = re.sub(r"\x1b\[[0-9;?]*[mlK]", "", frame).strip().splitlines()
    assert len(lines) == 9 and "\x1b[2J" not in frame
    assert r"[red]a\x1b[2J\n:smile:" in lines[1] and "500/2,000  return 123.5" in lines[1]
    assert "54 more running" in lines[-2] and lines[-1].startswith("12/50 [trials]")
    rest = capsys.readouterr().out
    assert "seed-1 failed. [/oops]" in rest and "\x1b[?25h" in rest  # the cursor is back


def fails(*_):
    raise RunError("Caf\xe9 is closed.")


@pytest.mark.parametrize("is_shown", [True, False])
def test_a_launcher_tells_of_failures_unless_it_is_to_be_quiet(monkeypatch, is_shown):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(raw := io.BytesIO(), "ascii"))
    SequentialLauncher().run([Call(fails, "a"), Call(lambda *_: 1)], show_progress=is_shown)
    expected = rb"a failed. Caf\\xe9 is closed.\s+1/2 done, 1 failed  in 0:00:0\d\s+" if is_shown else b""
    assert re.fullmatch(expected, raw.getvalue())


def test_a_reader_that_has_left_ends_no_job(monkeypatch):
    class Broken(io.StringIO):
        def write(self, text):
            raise BrokenPipeError

    monkeypatch.setattr(sys, "stdout", Broken())
    assert SequentialLauncher().run([Call(fails), Call(lambda *_: 1)])[1].result == 1
