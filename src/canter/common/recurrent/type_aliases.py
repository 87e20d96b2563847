"""The names of sb3-contrib's `common.recurrent.type_aliases`."""

from canter.data.samples import RecurrentDictRolloutBufferSamples, RecurrentRolloutBufferSamples
from canter.nets.recurrent import RNNStates

__all__ = ["RNNStates", "RecurrentDictRolloutBufferSamples", "RecurrentRolloutBufferSamples"]
