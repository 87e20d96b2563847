"""The records that buffers hand out."""

from typing import Any, NamedTuple

from torch import Tensor


class RolloutBufferSamples(NamedTuple):
    """A minibatch. `actions` is float32 [batch, action_dim], and the last four are [batch]."""

    observations: Any
    """[batch, ...], or dicts and tuples of those."""
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor


DictRolloutBufferSamples = RolloutBufferSamples
