"""Ways for an environment in another process to go wrong, and ways to watch that from outside."""

import ctypes
import faulthandler
import os
import signal
import time
from pathlib import Path

import pytest

from tests.envs.samples import FreshClock

POSIX = [
    pytest.mark.skipif(os.name != "posix", reason="forks, and sends signals"),
    pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning"),
    pytest.mark.timeout(60),
]


class Faulty(FreshClock):
    """Calls `trouble` when it is told to, or at the start of the method that `where` names."""

    def __init__(self, where=None, trouble=None, length=3):
        super().__init__(length)
        self.where, self.trouble = where, trouble
        self.reach("make")

    def reach(self, place):
        if place == self.where:
            self.trouble()

    def do(self, function):
        return function()

    def reset(self, **kwargs):
        self.reach("reset")
        return super().reset(**kwargs)

    def step(self, action):
        self.reach("step")
        return super().step(action)

    def close(self):
        self.reach("close")


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def segfault():
    faulthandler.disable()
    ctypes.string_at(0)


def hold_the_gil():
    while True:
        ctypes.PyDLL(None).sleep(100)


def leave_a_child(pid_file):
    """Forks a process that keeps every descriptor open until the test removes `pid_file`."""
    pid_file.touch()
    if os.fork() == 0:
        deadline = time.monotonic() + 60
        while pid_file.exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        os._exit(0)


def descendants(pid):
    children = [
        int(child) for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split()
    ]
    return [*children, *(further for child in children for further in descendants(child))]


def state_of(pid):
    """The letter that `ps` shows, or "Z" for a process that has gone."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0]
    except OSError:
        return "Z"


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()
