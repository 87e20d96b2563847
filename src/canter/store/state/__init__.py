"""The running state of Python objects as plain data, and putting it back into equivalent objects that are fresh.

A class takes over by defining `_capture_state(folder)` and `_restore_state(data, folder)`, or leaves attributes out by
listing them in `_not_state`. `folder` is for side files. Objects in `apart` are neither read nor changed.
"""

from canter.store.state.capturing import capture, capture_attributes, passed_over
from canter.store.state.generators import capture_global_generators, global_generators_kept, restore_global_generators
from canter.store.state.kinds import ResumeWarning
from canter.store.state.restoring import restore, restore_attributes

__all__ = [
    "ResumeWarning",
    "capture",
    "capture_attributes",
    "capture_global_generators",
    "global_generators_kept",
    "passed_over",
    "restore",
    "restore_attributes",
    "restore_global_generators",
]
