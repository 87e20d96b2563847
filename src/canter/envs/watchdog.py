"""A small process that kills the workers of a parent that has died. It runs this file, and imports little else.

A worker cannot see to that itself: it may be stopped, or stuck in native code that holds the GIL.
"""

import contextlib
import os
import signal
import sys
import threading
import time

GRACE_S = 2.0
"""For a worker that is able to close its environment."""
_PERIOD_S = 0.1


def is_running(pid: int) -> bool:
    """Whether a process exists and has not ended. Windows has no harmless way to ask, so there it is always true."""
    if sys.platform == "win32":
        return True
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    try:
        with open(f"/proc/{pid}/stat", "rb") as status:
            return status.read().rpartition(b") ")[2][:1] != b"Z"
    except OSError:
        return True


def kill(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, getattr(signal, "SIGKILL", signal.SIGTERM))


def _listen(pids: set[int]) -> None:
    """The parent writes a line for each process that it starts."""
    for line in open(0, "rb", buffering=0):  # noqa: SIM115
        if sys.platform == "win32":
            import _winapi

            with contextlib.suppress(OSError):
                _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, int(line))  # so the number is never given to another
                pids.add(int(line))
        else:
            pids.add(int(line))


def _watch(parent: int) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    pids: set[int] = set()
    listener = threading.Thread(target=_listen, args=(pids,), daemon=True)
    listener.start()

    def pause() -> None:
        time.sleep(_PERIOD_S)
        pids.difference_update([pid for pid in list(pids) if not is_running(pid)])  # before a number is used again

    # The end of the pipe is not sign enough: a fork of the parent holds it open.
    while listener.is_alive() and (sys.platform == "win32" or os.getppid() == parent):
        pause()
    deadline = time.monotonic() + GRACE_S
    pause()
    while pids and time.monotonic() < deadline:
        pause()
    for pid in list(pids):
        kill(pid)


if __name__ == "__main__":
    _watch(int(sys.argv[1]))
    os._exit(0)
