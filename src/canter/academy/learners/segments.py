"""From agents' segments to a rollout that PPO learns from."""

from typing import Any, NamedTuple

import numpy as np

from canter.academy.learners.base import Report, Segment
from canter.academy.learners.critics import advantages_of, remembered_values_of, values_of
from canter.academy.records import BrainSpec
from canter.data.buffers import BaseBuffer, built_in
from canter.data.rollout import RolloutBuffer
from canter.data.samples import (
    MaskableRolloutBufferSamples,
    PaddedMaskedSequenceSamples,
    PaddedSequenceSamples,
    RolloutBufferSamples,
)
from canter.nets.mlagents import memory_to_state
from canter.nets.recurrent import RNNStates
from canter.replay.tree import leaves_of, map_leaves, with_leaves

_MOST_WAITING = 512
"""Rows. The critic is the same until the next update, so they wait only to be valued in fewer calls."""
_NORMALIZER_LAG = 1 / 200
"""The share of all steps that a normaliser may be behind by. Telling it of each segment costs more than learning."""


class _Valued(NamedTuple):
    """Segments end to end. Rewards and values have a column for each reward signal."""

    observations: Any
    masks: np.ndarray | None
    notes: np.ndarray
    """The action before clipping, the log-probability of each of its entries, and the entropy."""
    rewards: np.ndarray
    """With the discounted value of where a segment has led added to its last."""
    values: np.ndarray
    lengths: np.ndarray
    memories: np.ndarray | None
    """`[window, 2, memory_size]`: the actor's and the critic's, where each training window begins."""


class Experience:
    """The segments since the last update.

    :param window: the length of the sequences that a memory learns from, or 1.
    :ivar rows: how many there are, counting the padding of each segment's last window.
    """

    def __init__(self, model: Any, spec: BrainSpec, strength: float, window: int, report: Report) -> None:
        self._model, self._spec, self._window, self._report = model, spec, window, report
        self._strengths = np.array([strength], np.float32)
        self.clear()

    def clear(self) -> None:
        self.rows = self._waiting_rows = 0
        self._waiting: list[Segment] = []
        self._valued: list[_Valued] = []
        self._critic_memories: dict[int, np.ndarray] = {}

    @property
    def _gammas(self) -> np.ndarray:
        return np.array([self._model.gamma], np.float32)

    def add(self, segment: Segment) -> None:
        steps = len(segment.rewards)
        self._waiting.append(segment)
        self._waiting_rows += steps
        self.rows += steps + -steps % self._window

    def keep_up(self) -> None:
        """A normaliser changes how agents act, and so hears of segments as soon as they could move it."""
        rows, model = self._waiting_rows, self._model
        if rows >= _MOST_WAITING or (rows > model.num_timesteps * _NORMALIZER_LAG and model.policy.normalize):
            self._value_waiting()

    def _value_waiting(self) -> None:
        segments, self._waiting, self._waiting_rows = self._waiting, [], 0
        model, spec = self._model, self._spec
        lengths = np.array([len(segment.rewards) for segment in segments])
        afters = (lengths + 1).cumsum() - 1
        acted = np.ones(afters[-1] + 1, bool)
        acted[afters] = False
        seen = spec.as_observation(tuple(map(np.concatenate, zip(*[each.observations for each in segments]))))
        observations = map_leaves(lambda leaf: leaf[acted], seen)
        if model.policy.normalize:
            model.policy.update_normalization(observations)
        values, memories = self._remember(segments) if model.policy.is_recurrent else (values_of(model, seen), None)

        rewards = np.concatenate([segment.rewards for segment in segments], dtype=np.float32)[:, None] * self._strengths
        terminated = np.array([[segment.terminated] for segment in segments])
        rewards[lengths.cumsum() - 1] += self._gammas * np.where(terminated, 0, values[afters])
        masks = np.concatenate([segment.masks for segment in segments])[acted] if spec.branches else None
        notes, values = np.concatenate([segment.notes[0] for segment in segments]), values[acted]
        self._valued.append(_Valued(observations, masks, notes, rewards, values, lengths, memories))
        self._report("Policy/Entropy", float(notes[:, -1].sum()) / len(notes))
        self._report("Policy/Extrinsic Value Estimate", float(values[:, 0].sum()) / len(values))

    def _remember(self, segments: list[Segment]) -> tuple[np.ndarray, np.ndarray]:
        """The values of all their observations, and `_Valued.memories`."""
        values, memories = [], []
        for segment in segments:
            actors: Any = segment.memories
            first = self._critic_memories.pop(segment.agent, None)
            if self._model.policy.shared_critic:
                first = actors[0]
            elif first is None or segment.starts_episode:
                first = np.zeros_like(actors[0])
            value, critics = remembered_values_of(self._model, self._spec.as_observation(segment.observations), first)
            if not segment.ends_episode:
                self._critic_memories[segment.agent] = critics[-1].copy()
            values.append(value)
            memories.append(np.stack([actors[:: self._window], critics[: -1 : self._window]], 1))
        return np.concatenate(values), np.concatenate(memories)

    def as_buffer(self) -> "SegmentBuffer":
        """Hands all of it over. Only the critic's memories stay."""
        if self._waiting:
            self._value_waiting()
        whole, self._valued, self.rows = _joined(self._valued), [], 0
        ends = np.zeros((len(whole.values), 1), np.float32)
        ends[whole.lengths.cumsum() - 1] = 1
        advantages = advantages_of(self._model, whole.rewards, whole.values, ends, self._gammas)
        actions, log_probs = np.split(whole.notes[:, :-1], 2, axis=1)
        if self._model.ratio == "joint":
            log_probs = log_probs.sum(1)
        columns: Any = (
            whole.observations,
            actions,
            whole.values,
            log_probs,
            advantages.mean(1),
            advantages + whole.values,
        )
        if whole.memories is not None:
            return SegmentBuffer(self._model, _in_windows(RolloutBufferSamples(*columns), whole, self._window))
        kind: Any = RolloutBufferSamples if whole.masks is None else MaskableRolloutBufferSamples
        return SegmentBuffer(self._model, kind._make((*columns, whole.masks)[: len(kind._fields)]))


def _joined(parts: list[_Valued]) -> _Valued:
    columns = zip(*map(leaves_of, parts))
    return with_leaves(parts[0], [None if column[0] is None else np.concatenate(column) for column in columns])


def _in_windows(rows: RolloutBufferSamples, whole: _Valued, window: int) -> Any:
    """Each segment is cut into `[window, step, ...]`. Padding repeats the last step, and has no advantage."""
    counts, stops = -(-whole.lengths // window), whole.lengths.cumsum()
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    index = (np.repeat(stops - whole.lengths, counts) + places * window)[:, None] + np.arange(window)
    lasts = np.repeat(stops - 1, counts)[:, None]
    mask, index = (index <= lasts).astype(np.float32), np.minimum(index, lasts)
    rows, masks = map_leaves(lambda column: None if column is None else column[index], (rows, whole.masks))
    memories: Any = whole.memories
    states = RNNStates(*[tuple(part.swapaxes(0, 1) for part in memory_to_state(memories[:, who])) for who in (0, 1)])
    columns: Any = *rows._replace(advantages=rows.advantages * mask), states, np.zeros_like(mask), mask
    return PaddedSequenceSamples(*columns) if masks is None else PaddedMaskedSequenceSamples._make((*columns, masks))


@built_in
class SegmentBuffer(RolloutBuffer):
    """A finished rollout of any size, whose arrays are already in the units that an epoch shuffles."""

    size_varies = True

    def __init__(self, model: Any, units: Any) -> None:
        BaseBuffer.__init__(self, len(units.returns), model.observation_space, model.action_space, model.device)
        self._units = map_leaves(np.ascontiguousarray, units)
        self.observations, self.actions, self.values, self.log_probs, self.advantages, self.returns = self._units[:6]
        self.action_masks = getattr(self._units, "action_masks", None)
        self.pos, self.full, self.generator_ready = self.buffer_size, True, True

    def _columns(self) -> Any:
        return self._units._replace(advantages=self.advantages)

    def in_units(self, batch_size: int | None) -> tuple[Any, int]:
        steps = self.advantages[0].size
        return self._columns(), max(batch_size // steps, 1) if batch_size else self.buffer_size
