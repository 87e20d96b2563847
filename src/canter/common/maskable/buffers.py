"""The names of sb3-contrib's `common.maskable.buffers`."""

from canter.data.rollout import MaskableDictRolloutBuffer, MaskableRolloutBuffer
from canter.data.samples import MaskableDictRolloutBufferSamples, MaskableRolloutBufferSamples

__all__ = [
    "MaskableDictRolloutBuffer",
    "MaskableDictRolloutBufferSamples",
    "MaskableRolloutBuffer",
    "MaskableRolloutBufferSamples",
]
