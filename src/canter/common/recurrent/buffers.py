"""The names of sb3-contrib's `common.recurrent.buffers`."""

from canter.data.episodes import create_sequencers, pad, pad_and_flatten
from canter.data.sequences import RecurrentDictRolloutBuffer, RecurrentRolloutBuffer

__all__ = ["RecurrentDictRolloutBuffer", "RecurrentRolloutBuffer", "create_sequencers", "pad", "pad_and_flatten"]
