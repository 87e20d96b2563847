"""From agents' segments to a rollout that PPO learns from."""

from typing import Any, NamedTuple

import numpy as np

from canter.academy.learners.base import Report, Segment
from canter.academy.learners.critics import advantages_of, remembered_values_of, values_of
from canter.academy.learners.signals import SignalReports, give_demonstrations, trail_of
from canter.academy.records import BrainSpec
from canter.data.buffers import BaseBuffer, built_in
from canter.data.chunks import joined
from canter.data.rollout import RolloutBuffer
from canter.data.samples import (
    MaskableRolloutBufferSamples,
    PaddedMaskedSequenceSamples,
    PaddedSequenceSamples,
    RolloutBufferSamples,
)
from canter.nets.recurrent import RNNStates
from canter.replay.tree import map_leaves
from canter.signals.records import Trail, joined_trails

_MOST_WAITING = 512
"""Rows. The critic is the same until the next update, so they wait only to be valued in fewer calls."""
_REWARDED_AT_ONCE = 64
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

    def __init__(self, model: Any, spec: BrainSpec, window: int, report: Report) -> None:
        self._model, self._spec, self._window, self._report = model, spec, window, report
        self._signal_reports = SignalReports(model.signals, report)
        self.clear()

    def clear(self) -> None:
        self.rows = self._waiting_rows = 0
        self._waiting: list[Segment] = []
        self._valued: list[_Valued] = []
        self._trails: list[Trail] = []
        """The same steps, for the reward signals that learn."""
        self._critic_memories: dict[int, np.ndarray] = {}

    @property
    def _gammas(self) -> np.ndarray:
        return self._model.signals.gammas(self._model.gamma)

    def add(self, segment: Segment) -> None:
        give_demonstrations(self._model.signals, self._spec)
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
        notes = np.concatenate([segment.notes[0] for segment in segments])
        trail = trail_of(spec, segments, self._as_taken(notes))
        seen, acted, observations = trail.observations, trail.rows, trail.seen(trail.rows)
        if model.policy.normalize:
            model.policy.update_normalization(observations)
        values, memories = self._estimate(segments, seen)

        rewards = self._rewards(segments, trail, observations)
        terminated = np.array([[self._is_worthless_after(segment)] for segment in segments]) & ~model.signals.endless
        rewards[lengths.cumsum() - 1] += self._gammas * np.where(terminated, 0, values[afters])
        masks = np.concatenate([segment.masks for segment in segments])[acted] if spec.branches else None
        values = values[acted]
        self._valued.append(_Valued(observations, masks, notes, rewards, values, lengths, memories))
        self._report("Policy/Entropy", float(notes[:, -1].sum()) / len(notes))
        self._signal_reports.values(values)

    def _estimate(self, segments: list[Segment], seen: Any) -> tuple[np.ndarray, np.ndarray | None]:
        """The values of all their observations, and `_Valued.memories`."""
        return self._remember(segments) if self._model.policy.is_recurrent else (values_of(self._model, seen), None)

    def _is_worthless_after(self, segment: Segment) -> bool:
        return segment.terminated

    def _as_learned(self, rows: Any) -> Any:
        """A subclass's last word on a whole rollout."""
        return rows

    def _as_taken(self, notes: np.ndarray) -> np.ndarray:
        """The actions as the agents got them, which is how demonstrations have them."""
        count, limit = self._spec.continuous, self._model.policy.action_limit
        actions = notes[:, : count + len(self._spec.branches)].copy()
        actions[:, :count] = actions[:, :count].clip(-limit, limit) / limit
        return actions

    def _rewards(self, segments: list[Segment], trail: Trail, observations: Any) -> np.ndarray:
        model, signals = self._model, self._model.signals
        if signals.learns:
            signals.observe(observations)
            self._trails.append(trail)
        rewards = signals.rewards_along(model._runtime, trail, model.device, _REWARDED_AT_ONCE)
        self._signal_reports.rewards(segments, rewards)
        return rewards

    def fit_signals(self) -> None:
        """Has the reward signals learn from what `as_buffer` has handed over."""
        model, trails, self._trails = self._model, self._trails, []
        if trails:
            manner = model.n_epochs, model.batch_size, model.device
            self._signal_reports.losses(model.signals.fit(model._runtime, joined_trails(trails), *manner))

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
        whole, self._valued, self.rows = joined(self._valued), [], 0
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
        columns = self._as_learned(RolloutBufferSamples(*columns))
        if whole.memories is not None:
            return SegmentBuffer(self._model, _in_windows(columns, whole, self._window))
        kind: Any = RolloutBufferSamples if whole.masks is None else MaskableRolloutBufferSamples
        return SegmentBuffer(self._model, kind._make((*columns, whole.masks)[: len(kind._fields)]))


def _in_windows(rows: RolloutBufferSamples, whole: _Valued, window: int) -> Any:
    """Each segment is cut into `[window, step, ...]`. Padding repeats the last step, and has no advantage."""
    counts, stops = -(-whole.lengths // window), whole.lengths.cumsum()
    places = np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts)
    index = (np.repeat(stops - whole.lengths, counts) + places * window)[:, None] + np.arange(window)
    lasts = np.repeat(stops - 1, counts)[:, None]
    mask, index = (index <= lasts).astype(np.float32), np.minimum(index, lasts)
    rows, masks = map_leaves(lambda column: None if column is None else column[index], (rows, whole.masks))
    memories: Any = whole.memories
    states = RNNStates(*[tuple(np.split(layers, 2, axis=2)) for layers in (memories[:, :1], memories[:, 1:])])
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
