"""What MA-POCA's critic makes of segments. Its programs depend on nothing but the padded size of the groups."""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from canter import replay
from canter.academy.learners.base import Mates, Segment
from canter.academy.learners.critics import estimated, remembered
from canter.academy.learners.segments import Experience
from canter.academy.records import BrainSpec
from canter.academy.settings.schema import SettingsWarning
from canter.data.chunks import joined
from canter.data.samples import RolloutBufferSamples
from canter.nets.memory import run_sequences
from canter.nets.mlagents import GroupView, memory_to_state, state_to_memory
from canter.replay.tree import map_leaves


class GroupedRows(NamedTuple):
    """Stands where a minibatch has its observations."""

    view: GroupView
    old_baselines: Any
    """`[batch, signal]`."""


def padded_size(members: int) -> int:
    """The next of 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    power = 1 << max(members - 1, 1).bit_length()
    return power * 3 // 4 if power > 2 and members <= power * 3 // 4 else power


class GroupExperience(Experience):
    """An agent's reward is its own, its group's and its mates'. Its return ends only when the whole group's does."""

    def clear(self) -> None:
        super().clear()
        self._grouped: list[GroupedRows] = []
        self._is_first_update, self._has_mates = True, False
        self._has_rewards = self._rewards_add_up = False

    @property
    def _largest(self) -> Tensor:
        return self._model.policy.mlp_extractor.largest

    def add(self, segment: Segment) -> None:
        mates = _mates_of(segment)
        if (members := 1 + mates.present.shape[1]) > int(self._largest):
            if self._waiting:  # their values are by the old scale of sizes
                self._value_waiting()
            self._largest.fill_(members)
        rewards = segment.rewards + mates.rewards
        if self._is_first_update and members > 1:
            self._has_mates = True
            self._has_rewards |= bool(segment.rewards.any())
            self._rewards_add_up |= bool(rewards.any())
        super().add(segment._replace(rewards=rewards))

    def _is_worthless_after(self, segment: Segment) -> bool:
        return segment.terminated and not _mates_of(segment).present[-1].any()

    def _estimate(self, segments: list[Segment], seen: Any) -> tuple[np.ndarray, np.ndarray | None]:
        view = view_of(self._spec, segments, seen, padded_size(int(self._largest)))
        stops = np.cumsum([len(segment.rewards) + 1 for segment in segments])
        if self._model.policy.is_recurrent:
            estimates, memories = self._walk_each(segments, view, stops)
        else:
            step, memories = self._model._runtime.step("values", _estimates), None
            estimates = estimated(self._model, partial(step, self._model.policy), view)
        rows = map_leaves(lambda column: np.delete(column, stops - 1, 0), GroupedRows(view, estimates[:, 1]))
        self._grouped.append(rows)
        for name, column in zip(self._model.signals.names, rows.old_baselines.T):
            self._report(f"Policy/{name.capitalize()} Baseline Estimate", float(column.sum()) / len(column))
        return estimates[:, 0], memories

    def _walk_each(self, segments: list[Segment], view: GroupView, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The estimates, and the memories of actor, value and baseline where each training window begins."""
        model, estimates, firsts = self._model, [], []
        step = model._runtime.step("values", _walk)
        for segment, stop in zip(segments, stops):
            actors: Any = segment.memories
            steps, first = len(actors), self._critic_memories.pop(segment.agent, None)
            if first is None or segment.starts_episode:
                first = np.zeros((2, actors.shape[1]), np.float32)
            own = map_leaves(lambda column, rows=slice(stop - steps - 1, stop): column[rows], view)  # type: ignore[misc]
            part, critics = remembered(model, step, own, first)
            if not segment.ends_episode:
                self._critic_memories[segment.agent] = critics[steps].copy()
            estimates.append(part)
            firsts.append(np.concatenate([actors[:, None], critics[:steps]], 1)[:: self._window])
        return np.concatenate(estimates), np.concatenate(firsts)

    def _as_learned(self, rows: RolloutBufferSamples) -> RolloutBufferSamples:
        if self._is_first_update:
            self._is_first_update = False
            self._warn_of_groups()
        size, parts, self._grouped = padded_size(int(self._largest)), self._grouped, []
        whole = joined([part._replace(view=_widened(part.view, size)) for part in parts])
        return rows._replace(observations=whole, advantages=(rows.returns - whole.old_baselines).mean(1))

    def _warn_of_groups(self) -> None:
        if not self._has_mates:
            problem = "No agent has had a group-mate of its own brain so far, so each learns alone"
        elif self._has_rewards and not self._rewards_add_up:
            problem = "The rewards within each group cancel so far, as rivals' do, which leaves nothing to learn from"
        else:
            return
        advice = "Groups are set by AgentGroup, by Unity's SimpleMultiAgentGroup, or by PettingZooWorld's groups"
        warnings.warn(f"{problem} under trainer_type poca. {advice}.", SettingsWarning, stacklevel=2)


def _mates_of(segment: Segment) -> Mates:
    if segment.mates is None:
        raise ValueError("MA-POCA needs segments that have `mates`.")
    return segment.mates


def view_of(spec: BrainSpec, segments: list[Segment], seen: Any, size: int) -> GroupView:
    """A row for each of `seen`, which is the segments' observations end to end.

    An agent that has terminated is left out of the group that outlives it, as it is out of the others' own views.
    """
    sensors = (seen,) if len(spec.observations) == 1 else seen
    rows, entries, first = len(sensors[0]), spec.continuous + len(spec.branches), 0
    observations = tuple(np.zeros((rows, size, *sensor.shape[1:]), sensor.dtype) for sensor in sensors)
    actions, present = np.zeros((rows, size, entries), np.float32), np.zeros((rows, size), bool)
    for table, own in zip((*observations, present), (*sensors, True)):
        table[:, 0] = own
    for segment in segments:
        mates, last = _mates_of(segment), first + len(segment.rewards)
        places = slice(1, 1 + mates.present.shape[1])
        for table, theirs in zip((*observations, present), (*mates.observations, mates.present)):
            table[first : last + 1, places] = theirs
        actions[first:last, places] = mates.notes[..., :entries]
        present[last, 0] = not (segment.terminated and mates.present[-1].any())
        first = last + 1
    return GroupView(spec.as_observation(observations), actions, present)


def _widened(view: GroupView, size: int) -> GroupView:
    if not (more := size - view.present.shape[1]):
        return view
    return map_leaves(lambda column: np.pad(column, [(0, 0), (0, more)] + [(0, 0)] * (column.ndim - 2)), view)


def _estimates(policy: Any, view: GroupView) -> Tensor:
    return policy.group_estimates(policy.group_features(view), view.present)


def _walk(policy: Any, view: GroupView, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Over consecutive steps, from `[(value, baseline), memory_size]`: the estimates, and the memory after each."""
    features, goes_on = policy.group_features(view).unflatten(0, (2, -1)), memory.new_zeros(2)

    def one_step(before: Tensor, pair: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        output, state = run_sequences(pair, memory_to_state(before), goes_on, policy.lstm_critic)
        after = state_to_memory(state)
        return after, (output, after)

    outputs, memories = replay.scan(one_step, memory, features.transpose(0, 1))[1]
    return policy.group_estimates(outputs.transpose(0, 1).flatten(0, 1), view.present), memories
