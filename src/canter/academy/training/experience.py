"""One brain's records, sorted by agent and cut into segments."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from canter.academy.learners.base import Choice, Segment
from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings
from canter.academy.training.mates import MateTracker

_FIRST_ROOM = 17
"""Rows for each agent. They double on demand, since a `time_horizon` may be far longer than any episode."""


class Episode(NamedTuple):
    """What came from an agent's first decision on. `length` counts decisions."""

    reward: float
    group_reward: float
    length: int
    mates_reward: float = 0.0
    is_outlived: bool = False
    """Its group goes on. These two are known only `with_mates`."""

    @property
    def earned(self) -> float:
        return self.reward + self.group_reward + self.mates_reward


@dataclass(slots=True)
class _Life:
    """An episode under way, as far as its segments have been cut."""

    agent: int
    reward: float = 0.0
    group_reward: float = 0.0
    length: int = 0


class Harvest(NamedTuple):
    segments: list[Segment]
    episodes: list[Episode]
    steps: int
    """The decisions whose outcomes are now in a segment, or would be if segments were kept."""
    newcomers: list[int]
    """The agents that have begun an episode."""


class Experience:
    """Each agent that is in an episode has a slot, which is `room` rows of every column. So an exchange costs one write
    for each column, however many agents there are. A row holds an observation, the rewards that came with it, and the
    decision that followed.

    :param keeps: whether to make segments. Without them it still counts, and carries memories.
    :param with_mates: whether segments have `mates`.
    """

    def __init__(
        self, spec: BrainSpec, horizon: int, memory_size: int = 0, keeps: bool = True, with_mates: bool = False
    ) -> None:
        self.keeps = keeps
        self._mates = MateTracker(spec) if with_mates else None
        self._horizon, self._room, self._options = horizon, min(horizon + 1, _FIRST_ROOM), sum(spec.branches)
        sensors = spec.observations if keeps else ()
        self._observations = [np.empty((0, *sensor.shape), sensor.dtype) for sensor in sensors]
        self._rewards = np.empty(0, np.float32)
        self._memories = np.empty((0, memory_size), np.float32) if keeps and memory_size else None
        # These three are made when they are first needed.
        self._masks: np.ndarray | None = None
        self._group_rewards: np.ndarray | None = None
        self._notes: list[np.ndarray] | None = None

        self._lives: list[_Life] = []
        self._filled = np.zeros(0, np.intp)
        self._memory = np.zeros((0, memory_size), np.float32) if memory_size else None
        self._slot_of: dict[int, int] = {}
        self._free: list[int] = []
        self._known_ids: bytes | None = None
        self._slots = self._rows = self._filled
        """Of the agents in the last decisions."""
        self._begin_harvest()

    def add(self, record: BrainRecord) -> None:
        """If it has decisions, and a learner makes them, `note` must come next."""
        if self._mates is not None and self.keeps:
            if record.lost:
                self.lose([agent for agent in record.lost if agent not in record.endings.ids])
                record = record._replace(lost=())
            self._mates.add(record)
        if len(record.endings.ids):
            self._end(record.endings)
        if record.lost:
            self.lose(record.lost)
        if len(record.decisions.ids):
            self._go_on(record.decisions)

    def memory(self) -> np.ndarray | None:
        """What the agents of the last decisions remember."""
        return None if self._memory is None else self._memory[self._slots]

    def note(self, choice: Choice) -> None:
        if self.keeps:
            if self._notes is None:
                self._notes = [np.empty((len(self._rewards), *note.shape[1:]), note.dtype) for note in choice.notes]
            for column, note in zip(self._notes, choice.notes):
                column[self._rows] = note
            if self._memories is not None:
                self._memories[self._rows] = self.memory()
            if self._mates is not None:
                self._mates.note(choice.notes[0].copy())
        if self._memory is not None:
            self._memory[self._slots] = choice.memory

    def harvest(self) -> Harvest | None:
        """All that is new since the last call, if anything is."""
        if self._mates is not None:
            self._segments += self._mates.take()
        if not (self._steps or self._newcomers or self._segments):
            return None
        harvest = Harvest(self._segments, self._episodes, self._steps, self._newcomers)
        self._begin_harvest()
        return harvest

    def under_way(self, agents: list[int]) -> list[int]:
        return [agent for agent in agents if agent in self._slot_of]

    def lose(self, agents: Iterable[int]) -> None:
        """Their episodes are cut short at what they last saw, and do not count as episodes."""
        agents = list(agents)
        for agent in agents:
            if (slot := self._release(agent)) is not None and (decisions := int(self._filled[slot]) - 1):
                self._cut(slot, decisions, ends=True, is_lost=True)
        if self._mates is not None:
            self._mates.lose(agents)

    def drop_all(self) -> None:
        """Forgets the episodes under way, and what is not yet in a segment."""
        if self._mates is not None:
            self._mates.lose(list(self._slot_of))
        for agent in list(self._slot_of):
            self._release(agent)

    def _begin_harvest(self) -> None:
        self._segments: list[Segment] = []
        self._episodes: list[Episode] = []
        self._newcomers: list[int] = []
        self._steps = 0

    def _release(self, agent: int) -> int | None:
        if (slot := self._slot_of.pop(agent, None)) is not None:
            self._free.append(slot)
            self._known_ids = None
        return slot

    def _end(self, endings: Endings) -> None:
        for index, (agent, is_truncated) in enumerate(zip(endings.ids.tolist(), endings.truncated.tolist())):
            if (slot := self._release(agent)) is None:  # it has made no decision in this episode
                continue
            decisions = int(self._filled[slot])
            row = slot * self._room + decisions
            for column, observations in zip(self._observations, endings.observations):
                column[row] = observations[index]
            self._rewards[row] = endings.rewards[index]
            self._write_group_rewards(row, None if endings.group_rewards is None else endings.group_rewards[index])
            self._cut(slot, decisions, ends=True, terminated=not is_truncated)
            life = self._lives[slot]
            outcome = (0.0, False) if self._mates is None or not self.keeps else self._mates.outcome(agent)
            self._episodes.append(Episode(life.reward, life.group_reward, life.length, *outcome))

    def _go_on(self, decisions: Decisions) -> None:
        if (ids := decisions.ids.tobytes()) != self._known_ids:
            self._slots, self._known_ids = self._find(decisions.ids.tolist()), ids
        slots = self._slots
        filled = self._filled[slots]
        rows = self._rows = slots * self._room + filled
        for column, observations in zip(self._observations, decisions.observations):
            column[rows] = observations
        self._rewards[rows] = decisions.rewards
        self._write_group_rewards(rows, decisions.group_rewards)
        if self._masks is None and decisions.masks is not None and self.keeps and self._options:
            self._masks = np.ones((len(self._rewards), self._options), bool)
        if self._masks is not None:
            self._masks[rows] = True if decisions.masks is None else decisions.masks
        self._filled[slots] = filled + 1
        if self._room - 1 in filled.tolist():
            if self._room > self._horizon:
                self._cut_at_horizon(slots[filled == self._horizon])
            else:
                self._resize(len(self._filled), min(2 * self._room - 1, self._horizon + 1))
            self._rows = slots * self._room + self._filled[slots] - 1

    def _write_group_rewards(self, rows: np.ndarray | int, rewards: np.ndarray | None) -> None:
        if self._group_rewards is None:
            if rewards is None:
                return
            self._group_rewards = np.zeros_like(self._rewards)
        self._group_rewards[rows] = 0 if rewards is None else rewards

    def _find(self, agents: list[int]) -> np.ndarray:
        slots = list(map(self._slot_of.get, agents))
        if None in slots:
            if (lacking := slots.count(None) - len(self._free)) > 0:
                self._resize(len(self._filled) + max(lacking, len(self._filled) // 2), self._room)
            slots = [self._admit(agent) if slot is None else slot for agent, slot in zip(agents, slots)]
        return np.array(slots, np.intp)

    def _admit(self, agent: int) -> int:
        slot = self._slot_of[agent] = self._free.pop()
        self._lives[slot], self._filled[slot] = _Life(agent), 0
        if self._memory is not None:
            self._memory[slot] = 0
        self._newcomers.append(agent)
        return slot

    def _cut_at_horizon(self, slots: np.ndarray) -> None:
        for slot in slots.tolist():
            self._cut(slot, self._horizon, ends=False)
        firsts = slots * self._room
        for column in (*self._observations, self._masks):
            if column is not None:
                column[firsts] = column[firsts + self._horizon]
        self._filled[slots] = 1

    def _cut(self, slot: int, decisions: int, ends: bool, terminated: bool = False, is_lost: bool = False) -> None:
        life, first = self._lives[slot], slot * self._room
        last, starts = first + decisions, not life.length
        rewards = self._rewards[first + 1 : last + 1].copy()
        life.reward += sum(rewards.tolist())
        if self._group_rewards is not None:
            shared = self._group_rewards[first + 1 : last + 1]
            life.group_reward += sum(shared.tolist())
            rewards += shared
        life.length += decisions
        self._steps += decisions
        if not self.keeps:
            return
        if self._masks is None:
            masks = np.ones((decisions + 1, self._options), bool) if self._options else None
        else:
            masks = self._masks[first : last + 1].copy()
            if ends:
                masks[-1] = True
        observations = tuple([column[first : last + 1].copy() for column in self._observations])
        notes = tuple([column[first:last].copy() for column in self._notes or ()])
        memories = None if self._memories is None else self._memories[first:last].copy()
        segment = Segment(life.agent, observations, masks, notes, memories, rewards, starts, terminated, ends)
        if self._mates is None:
            self._segments.append(segment)
        else:
            self._mates.complete(segment, is_lost)

    def _resize(self, count: int, room: int) -> None:
        had = len(self._filled)

        def moved(column: np.ndarray, blank: bool = False) -> np.ndarray:
            row = column.shape[1:]
            grown = (np.ones if blank else np.zeros)((count, room, *row), column.dtype)
            grown[:had, : self._room] = column.reshape(had, self._room, *row)
            return grown.reshape(count * room, *row)

        self._observations, self._rewards = list(map(moved, self._observations)), moved(self._rewards)
        self._notes = None if self._notes is None else list(map(moved, self._notes))
        self._memories = None if self._memories is None else moved(self._memories)
        self._group_rewards = None if self._group_rewards is None else moved(self._group_rewards)
        self._masks = None if self._masks is None else moved(self._masks, blank=True)
        self._room = room
        self._filled = np.pad(self._filled, (0, count - had))
        self._memory = None if self._memory is None else np.pad(self._memory, ((0, count - had), (0, 0)))
        self._lives += [_Life(-1) for _ in range(had, count)]
        self._free += reversed(range(had, count))
