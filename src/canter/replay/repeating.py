"""Checks for a scan that stands in for a Python loop, whose other work is then done after it and not in between."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator

from canter.replay.current import active_recording


@contextlib.contextmanager
def without_effects(reason: str, *, may_draw: bool = False) -> Iterator[None]:
    """Refuses a recording in which the code inside changes a tensor that outlasts the step, or draws noise."""
    recording = active_recording()
    before = (len(recording.written), recording.effects) if recording else (0, 0)
    yield
    if recording and (len(recording.written) > before[0] or (recording.effects > before[1] and not may_draw)):
        recording.refuse(reason, recording.inspector.last_user_site)


def refuse_reading(names: Collection[str]) -> None:
    """Refuses a recording that has read an attribute of one of these names, which the loop would have changed."""
    if recording := active_recording():
        with recording.paused():
            name = recording.inspector.reach.guards.first_watched(names)
        if name:
            recording.refuse(f"runs code that reads `{name}`, which changes as it goes")
