"""Which version of the user's own code a run was made with."""

import os
import subprocess
from typing import NamedTuple

_PATIENCE = 10
"""Seconds. A repository on a slow disk is no reason to hold a run up."""


class GitState(NamedTuple):
    commit: str | None = None
    dirty: bool | None = None
    """Whether a tracked file differs from the commit. Others do not count: the runs themselves are among them."""


def git_state(folder: str | os.PathLike[str] | None = None) -> GitState:
    """That of the repository around `folder`, by default the working directory. What git cannot tell is None."""
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    if commit is None:
        return GitState()
    changes = _git(folder, "status", "--porcelain", "--untracked-files=no")
    return GitState(commit, None if changes is None else bool(changes))


def _git(folder: str | os.PathLike[str] | None, *arguments: str) -> str | None:
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except (OSError, subprocess.TimeoutExpired):
        return None
    return done.stdout.decode(errors="replace").strip() if done.returncode == 0 else None
