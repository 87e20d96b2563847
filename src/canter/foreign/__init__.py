"""Writing files that Stable-Baselines3 2.9 and sb3-contrib load, with neither installed.

Reading theirs is part of `canter.store`.
"""

from canter.foreign.buffers import write_buffer, write_statistics
from canter.foreign.models import write_model
from canter.foreign.pickler import NotInPeerError

__all__ = ["NotInPeerError", "write_buffer", "write_model", "write_statistics"]
