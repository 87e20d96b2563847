"""What the calling thread is in the middle of: a recording, a scan, a step with its own noise."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from canter.replay.noise import Noise
    from canter.replay.record import Recording


class _Current(threading.local):
    recording: Recording | None = None
    noise: Noise | None = None
    scan_depth = 0


current = _Current()


def active_recording() -> Recording | None:
    """The recording that operators are going into. A refused one, finishing eagerly, does not count."""
    recording = current.recording
    return recording if recording is not None and recording.active else None


def is_recording() -> bool:
    """Whether the operators that run now are being recorded."""
    return active_recording() is not None
