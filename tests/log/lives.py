"""Checkpoints through a real archive, and scripts in forked processes that are really killed."""

import contextlib
import os
import signal
import traceback
import warnings
from pathlib import Path

import pytest

from canter.store.archive import load_archive, save_archive
from canter.store.state import capture, restore

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def save(obj, name="1", folder="run"):
    Path(folder, "parts").mkdir(parents=True, exist_ok=True)
    save_archive(Path(folder, name), "state", {"state": capture(obj, Path(folder, "parts").resolve())})


def saved(name="1", folder="run"):
    return load_archive(Path(folder, name), "state")["state"]


def load(obj, name="1", folder="run"):
    restore(obj, saved(name, folder), Path(folder, "parts").resolve())
    return obj


def killed(script):
    """Runs `script` in a process that then gets SIGKILL. What it returns stays open until then."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        child = os.fork()
    if child == 0:
        try:
            _kept = script()
            os.kill(os.getpid(), signal.SIGKILL)
        except BaseException:
            os.write(2, traceback.format_exc().encode())
        os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL


@contextlib.contextmanager
def full_disk(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
