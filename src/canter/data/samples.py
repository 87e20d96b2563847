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


class MaskableRolloutBufferSamples(NamedTuple):
    """`RolloutBufferSamples` with the options that were allowed, as float32 ones [batch, options]."""

    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    action_masks: Tensor


class RecurrentRolloutBufferSamples(NamedTuple):
    """`RolloutBufferSamples` whose rows are sequences of one length, one after another."""

    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    lstm_states: Any
    """`RNNStates` before each sequence's first step."""
    episode_starts: Tensor
    mask: Tensor
    """All ones, unless this is one of `PADDED_SAMPLES`."""


class MaskedSequenceSamples(NamedTuple):
    """Both of those at once."""

    observations: Any
    actions: Tensor
    old_values: Tensor
    old_log_prob: Tensor
    advantages: Tensor
    returns: Tensor
    lstm_states: Any
    episode_starts: Tensor
    mask: Tensor
    action_masks: Tensor


class PaddedSequenceSamples(RecurrentRolloutBufferSamples):
    """Sequences that end in padding, where `mask` is 0. Losses give those rows no weight, and so keep their shapes."""


class PaddedMaskedSequenceSamples(MaskedSequenceSamples):
    """The same with action masks."""


PADDED_SAMPLES = (PaddedSequenceSamples, PaddedMaskedSequenceSamples)


def row_weights(batch: Any) -> Tensor | None:
    """What makes a mean over all rows one over the real rows. None if those are all."""
    return batch.mask / batch.mask.mean() if isinstance(batch, PADDED_SAMPLES) else None


DictRolloutBufferSamples = RolloutBufferSamples
MaskableDictRolloutBufferSamples = MaskableRolloutBufferSamples
RecurrentDictRolloutBufferSamples = RecurrentRolloutBufferSamples


class ReplayBufferSamples(NamedTuple):
    """A batch of transitions. `actions` is [batch, action_dim], and the last three are float32 [batch, 1]."""

    observations: Any
    """[batch, ...] in the space's dtype, or dicts and tuples of those."""
    actions: Tensor
    next_observations: Any
    dones: Tensor
    """1 where the episode terminated. A time limit does not count."""
    rewards: Tensor
    discounts: Tensor | None = None
    """With n-step returns, what the value of `next_observations` is multiplied by. None stands for gamma."""


class DictReplayBufferSamples(NamedTuple):
    """`ReplayBufferSamples` of Dict observations. Programs tell the two apart by class."""

    observations: dict[str, Any]
    actions: Tensor
    next_observations: dict[str, Any]
    dones: Tensor
    rewards: Tensor
    discounts: Tensor | None = None


class Transitions(NamedTuple):
    """`ReplayBufferSamples` with what priorities and masks add. Each addition is None where it is not in use."""

    observations: Any
    actions: Tensor
    next_observations: Any
    dones: Tensor
    rewards: Tensor
    discounts: Any = None
    weights: Tensor | None = None
    """What each sample's loss is multiplied by, to undo the bias of prioritised sampling. Float32 [batch, 1]."""
    indices: Tensor | None = None
    """Where the samples lie in a prioritised buffer, int64 [batch]."""
    action_masks: Tensor | None = None
    """The actions that were allowed, bool [batch, actions]."""
    next_action_masks: Tensor | None = None
