"""Between one player's behaviors, which have teams and positional actions, and the world's brains."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings, no_decisions, no_endings
from canter.academy.unity.errors import DamagedMessage, UnityError
from canter.envs.unity_protocol import messages
from canter.envs.unity_protocol.agent_lists import AgentReader, Rows

Columns = TypeVar("Columns", Decisions, Endings)
_ID_BITS = 32


class Part(NamedTuple):
    """What one behavior of one player has sent in one message."""

    behavior: "Behavior"
    decisions: Decisions
    endings: Endings


class Behavior:
    """One team of a brain, in one launch of a player.

    :param launch: counts the world's launches. It keeps the ids of agents and groups apart from those of the others.
    """

    def __init__(self, reader: AgentReader, launch: int) -> None:
        self.name, self.spec, self._reader = reader.name, reader.spec, reader
        self.brain, _, query = self.name.partition("?")
        team = re.search(r"(?:^|&)team=(-?\d{1,10})(?:&|$)", query)
        self._team, self._offset = int(team[1]) if team else 0, launch << _ID_BITS
        self.living: set[int] = set()
        self._answered: np.ndarray | None = None
        """Which of the last message's requests for a decision are in its `Part`, if not all."""

    def read(self, data: bytes) -> Part:
        rows = self._reader.read(data)
        ids = rows.ids + self._offset if self._offset else rows.ids
        groups = rows.groups if rows.groups is None else np.where(rows.groups != 0, rows.groups + self._offset, 0)
        teams = np.full(len(ids), self._team) if self._team else None
        deciding: Any = slice(None)
        ending: Any = slice(0)
        listed, self._answered = ids.tolist(), None
        if len(set(listed)) < len(listed):
            deciding, ending = _untangle(rows)
            self._answered = deciding[~rows.done]
        elif np.count_nonzero(rows.done):
            deciding, ending = ~rows.done, rows.done
        if isinstance(ending, np.ndarray):
            self.living.difference_update(ids[ending].tolist())
            listed = ids[deciding].tolist()
        self.living.update(listed)

        def rows_of(chosen: Any, special: np.ndarray | None) -> list[Any]:
            rest = (rows.rewards, special, teams, groups, rows.group_rewards)
            observations = tuple([values[chosen] for values in rows.observations])
            return [ids[chosen], observations, *[None if column is None else column[chosen] for column in rest]]

        return Part(self, Decisions(*rows_of(deciding, rows.masks)), Endings(*rows_of(ending, rows.truncated)))

    def write(self, actions: np.ndarray) -> bytes:
        """Unity counts on an action for each request, even one that the same message has made void."""
        if self._answered is not None and not self._answered.all():
            count = len(self._answered)
            idle = np.zeros((count, self.spec.continuous)), np.zeros((count, len(self.spec.branches)), np.int64)
            given = iter(actions)
            rows = [
                next(given) if is_ours else row for is_ours, row in zip(self._answered, messages.write_actions(*idle))
            ]
            return b"".join(row.tobytes() for row in rows)
        return actions.tobytes()


def _untangle(rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """The rows that decide and those that end, with each id at most once among either, and its ending the earlier.

    An agent ends and then decides whenever it begins a new episode at once. Other orders are rare. A request that
    another row of the agent follows is never acted on, so its reward moves to that row. A second ending is of an
    episode in which no action was taken.
    """
    deciding, ending = ~rows.done, np.zeros_like(rows.done)
    asked: dict[int, int] = {}
    ended: set[int] = set()
    for row, (agent, is_done) in enumerate(zip(rows.ids.tolist(), rows.done.tolist())):
        if (void := asked.pop(agent, None)) is not None:
            deciding[void] = False
            rows.rewards[row] += rows.rewards[void]
            if rows.group_rewards is not None:
                rows.group_rewards[row] += rows.group_rewards[void]
        if not is_done:
            asked[agent] = row
        elif agent not in ended:
            ending[row] = True
            ended.add(agent)
    return deciding, ending


class Behaviors:
    """Those of one launch of a player.

    :param specs: the world's, which grow as behaviors appear.
    """

    def __init__(self, specs: dict[str, BrainSpec], launch: int, package_version: str) -> None:
        self._specs, self._launch, self._package_version = specs, launch, package_version
        self._announced: dict[str, messages.ActionLayout] = {}
        self.known: dict[str, Behavior] = {}

    def announce(self, layouts: Mapping[str, messages.ActionLayout]) -> None:
        self._announced.update(layouts)

    def read(self, agents: Mapping[str, bytes]) -> list[Part]:
        parts = []
        for name, data in agents.items():
            try:
                if data:
                    parts.append((self.known.get(name) or self._meet(name, data)).read(data))
            except DamagedMessage as error:
                raise DamagedMessage(f"for behavior {name}, {error}") from None
        return parts

    def _meet(self, name: str, data: bytes) -> Behavior:
        if name not in self._announced:
            raise DamagedMessage("it has sent agents and has never said what their actions are")
        behavior = Behavior(AgentReader(name, self._announced[name], data, self._package_version), self._launch)
        spec = self._specs.setdefault(behavior.brain, behavior.spec)
        if spec.outline() != behavior.spec.outline():
            raise UnityError(
                f"{name} has {behavior.spec.outline()}, and other agents named {behavior.brain} have "
                f"{spec.outline()}. Give them the same sensors and actions, or different Behavior Names."
            )
        self.known[name] = behavior
        return behavior


def merged(spec: BrainSpec, parts: Sequence[Part], lost: Sequence[int]) -> BrainRecord:
    """One brain's record, with its decisions in the order of `parts`."""
    if len(parts) == 1:
        return BrainRecord(parts[0].decisions, parts[0].endings, tuple(lost))
    if not parts:
        return BrainRecord(no_decisions(spec), no_endings(spec), tuple(lost))
    endings = _joined([part.endings for part in parts])
    if len(set(endings.ids.tolist())) < len(endings.ids):  # messages with no request between them
        firsts = np.sort(np.unique(endings.ids, return_index=True)[1])
        columns: Any = [column if column is None else _taken(column, firsts) for column in endings]
        endings = Endings(*columns)
    return BrainRecord(_joined([part.decisions for part in parts]), endings, tuple(lost))


def _taken(column: Any, rows: np.ndarray) -> Any:
    return tuple(values[rows] for values in column) if isinstance(column, tuple) else column[rows]


def _joined(pieces: list[Columns]) -> Columns:
    filled = [piece for piece in pieces if len(piece.ids)] or pieces[:1]
    if len(filled) == 1:
        return filled[0]
    columns: list[Any] = []
    for name, column in zip(filled[0]._fields, zip(*filled)):
        if name == "observations":
            columns.append(tuple(map(np.concatenate, zip(*column))))
        else:
            columns.append(_stacked(column, [len(piece.ids) for piece in filled], blank=name == "masks"))
    return type(filled[0])(*columns)


def _stacked(column: Sequence[np.ndarray | None], counts: list[int], blank: bool) -> np.ndarray | None:
    if not (given := [values for values in column if values is not None]):
        return None
    if len(given) < len(column):
        shape, dtype = given[0].shape[1:], given[0].dtype
        given = [np.full((n, *shape), blank, dtype) if values is None else values for values, n in zip(column, counts)]
    return np.concatenate(given)
