"""What each agent's group-mates see, do and earn, for a learner whose critic judges the whole group."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from canter.academy.learners.base import Mates, Segment
from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings

_Sensors = tuple[np.ndarray, ...]


@dataclass(slots=True, eq=False)
class _Group:
    """An agent without a group has one to itself, whose id is 0."""

    id: int
    members: list["_Member"] = field(default_factory=list)
    departed: list["_Member"] = field(default_factory=list)
    """Those whose episodes have ended since any of the others last looked."""
    level: float = 0.0
    """All the group reward so far. Of the rows of one exchange, that which moves it furthest has missed least."""
    rise: float = 0.0
    earned: float = 0.0
    """These two are of this exchange: the change in `level`, and the members' own rewards."""
    has_begun: bool = False
    """False in the exchange in which it is formed."""
    has_looked: bool = False
    """Whether in this exchange one has decided, and not for the first time."""


@dataclass(slots=True, eq=False)
class _Member:
    """One episode of an agent. The three lists have an entry for each of its rows that is not yet in a segment."""

    agent: int
    group: _Group
    observation: _Sensors
    level: float
    note: np.ndarray | None = None
    owed: float = 0.0
    """What its mates have earned since its last row."""
    mates_total: float = 0.0
    is_truncated: bool = False
    is_outlived: bool = False
    sights: list[list[_Sensors]] = field(default_factory=list)
    notes: list[list[np.ndarray | None]] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    last_segment: Segment | None = None


class MateTracker:
    """A mate counts with its latest observation and decision, so the members of a group need not decide together.

    The last segment of an agent that ends before its group is held back until one of the others next decides, or all
    have ended. Only then is it known what that agent has left behind.
    """

    def __init__(self, spec: BrainSpec) -> None:
        self._spec = spec
        self._living: dict[int, _Member] = {}
        self._ended: dict[int, _Member] = {}
        """Those of the last record."""
        self._groups: dict[int, _Group] = {}
        self._deciding: list[_Member] = []
        self._ready: list[Segment] = []

    def add(self, record: BrainRecord) -> None:
        """After `lose` has had the record's lost agents, and before its other segments are cut."""
        touched: dict[_Group, None] = {}
        self._ended = {}
        endings = zip(_rows(record.endings), record.endings.truncated.tolist())
        for (agent, observation, _, reward, group_reward), cut in endings:
            if (member := self._living.pop(agent, None)) is not None:
                self._ended[agent], member.is_truncated = member, cut
                self._hear(member, observation, reward, group_reward, touched)
                member.group.members.remove(member)
                member.group.departed.append(member)
        rows = list(_rows(record.decisions))
        for agent, observation, _, reward, group_reward in rows:
            if (member := self._living.get(agent)) is not None:
                self._hear(member, observation, reward, group_reward, touched)
        for group in touched:
            for member in (*group.members, *group.departed):
                member.owed += group.earned
            group.level += group.rise
            group.earned = group.rise = 0.0
        for member in self._ended.values():
            member.mates_total += member.owed
            member.is_outlived = bool(member.group.members)
        for agent, _, group_id, _, _ in rows:
            if (member := self._living.get(agent)) is not None:
                member.rewards.append(member.owed)
                member.mates_total += member.owed
                member.owed, member.level = 0.0, member.group.level
                if member.group.id == group_id:
                    member.group.has_looked = True
                else:
                    member.group.members.remove(member)
        for group in touched:
            self._dissolve_if_empty(group)  # before it is joined by agents whose episodes are the next one's

        self._deciding = [self._seat(*row) for row in rows]
        for member in self._deciding:
            member.sights.append([mate.observation for mate in member.group.members if mate is not member])
            member.group.has_begun = True
        for group in touched:
            if group.has_looked:
                self._settle(group)
                group.has_looked = False

    def note(self, notes: np.ndarray) -> None:
        """:param notes: a row for each of the last decisions."""
        for member, note in zip(self._deciding, notes):
            member.note = note
        for member in self._deciding:
            member.notes.append([mate.note for mate in member.group.members if mate is not member])

    def complete(self, segment: Segment, is_lost: bool) -> None:
        """Gives a segment its mates. `take` returns it, now or later."""
        if is_lost or not segment.ends_episode:
            self._release(self._living[segment.agent], segment)
        elif (member := self._ended[segment.agent]) in member.group.departed:
            member.last_segment = segment
        else:
            self._release(member, segment)

    def outcome(self, agent: int) -> tuple[float, bool]:
        """For one that has just ended: what its mates earned in its episode, and whether any of them go on."""
        return self._ended[agent].mates_total, self._ended[agent].is_outlived

    def take(self) -> list[Segment]:
        ready, self._ready = self._ready, []
        return ready

    def lose(self, agents: Iterable[int]) -> None:
        """After their last segments are complete."""
        groups = []
        for agent in agents:
            if (member := self._living.pop(agent, None)) is not None:
                member.group.members.remove(member)
                groups.append(member.group)
                if member.group.departed:  # for them it goes on, as after a time limit
                    member.is_truncated = True
                    member.group.departed.append(member)
        for group in groups:
            self._dissolve_if_empty(group)

    def _hear(
        self, member: _Member, observation: _Sensors, reward: float, group_reward: float, touched: dict[_Group, None]
    ) -> None:
        group, member.observation = member.group, observation
        touched[group] = None
        group.earned += reward
        member.owed -= reward
        member.level += group_reward
        group.rise = max(group.rise, member.level - group.level, key=abs)

    def _seat(self, agent: int, observation: _Sensors, group_id: int, _: float, group_reward: float) -> _Member:
        if (member := self._living.get(agent)) is not None and member.group.id == group_id:
            return member
        if (group := self._groups.get(group_id)) is None:
            group = _Group(group_id)
            if group_id:
                self._groups[group_id] = group
        if member is None:
            level = group.level + (group_reward if group.has_begun and not group.has_looked else 0.0)
            member = self._living[agent] = _Member(agent, group, observation, level)
        else:
            member.group, member.level = group, group.level
        group.members.append(member)
        return member

    def _dissolve_if_empty(self, group: _Group) -> None:
        if not group.members:
            self._settle(group)
            self._groups.pop(group.id, None)

    def _settle(self, group: _Group) -> None:
        """One that was cut short is still there to be valued, in place of the new episode that it may have begun."""
        departed, group.departed = group.departed, []
        cut_short = [member for member in departed if member.is_truncated]
        replaced = {member.agent for member in cut_short}
        remaining = cut_short + [member for member in group.members if member.agent not in replaced]
        for member in departed:
            member.sights.append([mate.observation for mate in remaining if mate is not member])
            member.rewards.append(member.owed + group.level - member.level)
            if member.last_segment is not None:
                self._release(member, member.last_segment)

    def _release(self, member: _Member, segment: Segment) -> None:
        steps = len(segment.rewards)
        sights, notes, rewards = member.sights[: steps + 1], member.notes[:steps], member.rewards[:steps]
        del member.sights[:steps], member.notes[:steps], member.rewards[:steps]
        counts = np.array([len(sight) for sight in sights])
        present = np.arange(counts.max()) < counts[:, None]
        observations = tuple(
            _laid_out([mate[place] for sight in sights for mate in sight], present, sensor.shape, sensor.dtype)
            for place, sensor in enumerate(self._spec.observations)
        )
        like = segment.notes[0]
        theirs = _laid_out([note for step in notes for note in step], present[:-1], like.shape[1:], like.dtype)
        self._ready.append(segment._replace(mates=Mates(present, observations, theirs, np.array(rewards, np.float32))))


def _rows(rows: Decisions | Endings) -> Iterable[tuple[int, _Sensors, int, float, float]]:
    """Each agent with its observation, group, reward and group reward."""
    zeros = [0] * len(rows.ids)
    groups, shared = (zeros if column is None else column.tolist() for column in (rows.groups, rows.group_rewards))
    # Copies, since these are kept for long after a world may have used its arrays again.
    sensors = zip(*[sensor.copy() for sensor in rows.observations])
    return zip(rows.ids.tolist(), sensors, groups, rows.rewards.tolist(), shared)


def _laid_out(entries: list, present: np.ndarray, shape: tuple[int, ...], dtype: np.typing.DTypeLike) -> np.ndarray:
    table = np.zeros((*present.shape, *shape), dtype)
    if entries:
        table[present] = entries
    return table
