import io
import re
import sys

import pytest

from canter.common.callbacks import EveryNTimesteps, ProgressBarCallback
from canter.common.logger import configure
from canter.training.callbacks import progress
from tests.training.callback_host import Host

HIDE_CURSOR, SHOW_CURSOR, ERASE_LINE = "\x1b[?25l", "\x1b[?25h", "\x1b[2K"


class Screen(io.StringIO):
    is_terminal = True

    def isatty(self):
        return self.is_terminal

    def frames(self):
        return re.split(r"[\r\n]+", re.sub(r"\x1b\[[?0-9;]*[A-Za-z]", "", self.getvalue()).strip())

    def lines(self):
        """What is left to see once erased text is gone."""
        visible = "\n".join(line.rpartition(ERASE_LINE)[2] for line in self.getvalue().split("\n"))
        return re.sub(r"\x1b\[[?0-9;]*[A-Za-z]", "", visible).splitlines()


@pytest.fixture
def stage(monkeypatch):
    """Sets up a terminal and a host whose every step takes a sixteenth of a second."""

    def set_up():
        screen, host = Screen(), Host()
        monkeypatch.setattr(sys, "stdout", screen)
        monkeypatch.setattr(progress, "monotonic", lambda: host.num_timesteps / 16)
        monkeypatch.setenv("TERM", "xterm")
        monkeypatch.setenv("COLUMNS", "80")
        for name in ("FORCE_COLOR", "TTY_COMPATIBLE", "TTY_INTERACTIVE"):
            monkeypatch.delenv(name, raising=False)
        return screen, host

    return set_up


def test_bar_shows_steps_return_speed_and_time_left_four_times_a_second(stage):
    screen, host = stage()
    host.num_timesteps = 1000
    host.learn(48, None, progress_bar=True, resume=True)
    frames = screen.frames()
    assert [int(re.search(r"(\d+)/48", frame)[1]) for frame in frames] == [*range(0, 49, 4), 48]
    assert frames[4].endswith("16/48  return 4  16 steps/s  0:00:02 left")
    assert frames[-1].endswith("48/48  return 4  16 steps/s  in 0:00:03")


def test_tables_appear_whole_above_the_bar(stage):
    screen, host = stage()
    host.logger = configure(None, ["stdout"])

    def log(locals_, globals_):
        host.logger.record("step", host.num_timesteps)
        host.logger.dump()
        return True

    host.learn(8, EveryNTimesteps(4, log), progress_bar=True)
    *tables, bar = screen.lines()
    assert tables == [line for step in (4, 8) for line in ("-" * 12, f"| step | {step} |", "-" * 12)]
    assert "8/8" in bar


def test_terminal_is_restored_after_an_exception(stage):
    screen, host = stage()

    def interrupt(locals_, globals_):
        assert HIDE_CURSOR in screen.getvalue()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        host.learn(8, interrupt, progress_bar=True)
    assert screen.getvalue().rindex(SHOW_CURSOR) > screen.getvalue().rindex(HIDE_CURSOR)
    assert sys.stdout is screen
    assert "1/8" in screen.lines()[-1]


def test_file_gets_one_plain_line_for_each_run(stage):
    screen, host = stage()
    screen.is_terminal = False
    bar = ProgressBarCallback()
    host.learn(32, bar).learn(16, bar)
    assert re.fullmatch(r"[^\x1b\n]* 32/32 .*\n[^\x1b\n]* 16/16 .*\n", screen.getvalue())
