"""Runs of AgentInfo messages, as arrays with a row for each."""

import re
import struct
import warnings
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from canter.envs.brain_spec import BrainSpec
from canter.envs.faults import is_finite
from canter.envs.unity_protocol import wire
from canter.envs.unity_protocol.errors import DamagedMessage, UnityError
from canter.envs.unity_protocol.messages import ActionLayout
from canter.envs.unity_protocol.sensors import Sensor, has_channels_last, read_observation
from canter.envs.unity_protocol.wire import Fields

_OBSERVATIONS = 13
_ZERO = bytes(4)
_VARINT = rb"[\x80-\xff]{0,9}[\x00-\x7f]"


class Rows(NamedTuple):
    """In the order sent. The columns are those of `Decisions` and `Endings`, with Unity's own ids."""

    ids: np.ndarray
    observations: tuple[np.ndarray, ...]
    rewards: np.ndarray
    done: np.ndarray
    truncated: np.ndarray
    masks: np.ndarray | None
    groups: np.ndarray | None
    group_rewards: np.ndarray | None


class _Columns(NamedTuple):
    """Fields as they are on the wire, with b"" for those that are absent."""

    rewards: Sequence[bytes]
    done: Sequence[bytes]
    truncated: Sequence[bytes]
    ids: Sequence[bytes]
    masks: Sequence[bytes]
    groups: Sequence[bytes]
    group_rewards: Sequence[bytes]
    contents: Sequence[Sequence[bytes]]


class AgentReader:
    """Reads the agents of one behavior, whose sensors are those of the first agent in `sample`."""

    def __init__(self, name: str, actions: ActionLayout, sample: bytes, package_version: str) -> None:
        self.name, self._options = name, sum(actions.branches)
        if not (agents := Fields(sample).repeated(1)):
            raise DamagedMessage("its list of agents has none")
        messages = Fields(agents[0]).repeated(_OBSERVATIONS)
        observations = [read_observation(message) for message in messages]
        channels_last = has_channels_last(observations, package_version)
        self._sensors = [Sensor(observation, channels_last) for observation in observations]
        self.spec = BrainSpec(tuple(sensor.spec for sensor in self._sensors), *actions)
        contents = [sensor.content_of(observation) for sensor, observation in zip(self._sensors, observations)]
        has_png = any(observation.is_png for observation in observations)
        self._pattern = None if has_png else _usual_agent(messages, contents, self._options)

    def read(self, data: bytes) -> Rows:
        columns = self._matched(data) or self._parsed(data)
        count = len(columns.ids)
        has_groups = any(columns.groups) or any(columns.group_rewards)
        rows = Rows(
            _integers(columns.ids),
            tuple(sensor.read(contents) for sensor, contents in zip(self._sensors, columns.contents)),
            _floats(columns.rewards),
            _flags(columns.done, count),
            _flags(columns.truncated, count),
            self._allowed(columns.masks),
            _integers(columns.groups) if has_groups else None,
            _floats(columns.group_rewards) if has_groups else None,
        )
        self._check_finite(rows)
        return rows

    def _matched(self, data: bytes) -> _Columns | None:
        """All agents in one pass of native code, if each is written just as Unity writes them."""
        if self._pattern is None or not (matches := self._pattern.findall(data)):
            return None
        sizes, bodies, rewards, done, truncated, ids, masks, *contents, groups, group_rewards, stray = zip(*matches)
        if any(stray) or sizes != tuple(map(wire.varint, map(len, bodies))):
            return None
        return _Columns(rewards, done, truncated, ids, masks, groups, group_rewards, contents)

    def _parsed(self, data: bytes) -> _Columns:
        if not (agents := [self._parse_agent(Fields(agent)) for agent in Fields(data).repeated(1)]):
            raise DamagedMessage("its list of agents has none")
        rewards, done, truncated, ids, masks, groups, group_rewards, *contents = zip(*agents)
        return _Columns(rewards, done, truncated, ids, masks, groups, group_rewards, contents)

    def _parse_agent(self, agent: Fields) -> tuple[bytes, ...]:
        messages = agent.repeated(_OBSERVATIONS)
        if len(messages) != len(self._sensors):
            raise DamagedMessage(
                f"agent {agent.integer(10)} has {len(messages)} sensors, and another has {len(self._sensors)}. "
                "All agents of a behavior need the same sensors"
            )
        mask = bytes(map(bool, agent.integers(11)))
        if mask and len(mask) != self._options:
            if any(mask):
                message = f"{self.name} has {self._options} options, so its action mask of {len(mask)} is not used."
                warnings.warn(message, stacklevel=1)
            mask = b""
        return (
            struct.pack("<f", agent.real(7)),
            b"\1" if agent.integer(8) else b"",
            b"\1" if agent.integer(9) else b"",
            wire.varint(agent.integer(10)),
            mask,
            wire.varint(group) if (group := agent.integer(14)) else b"",
            struct.pack("<f", reward) if (reward := agent.real(15)) else b"",
            *(sensor.content_of(read_observation(message)) for sensor, message in zip(self._sensors, messages)),
        )

    def _allowed(self, masks: Sequence[bytes]) -> np.ndarray | None:
        """Unity marks what is forbidden."""
        if not any(masks):
            return None
        nothing = bytes(self._options)
        return np.frombuffer(b"".join([mask or nothing for mask in masks]), np.uint8).reshape(len(masks), -1) == 0

    def _check_finite(self, rows: Rows) -> None:
        for index, values in enumerate((rows.rewards, rows.group_rewards, *rows.observations)):
            if values is not None and not is_finite(values):
                row, *place = np.argwhere(~np.isfinite(values))[0].tolist()
                where = ["its reward", "its group's reward", *(f"value {place} of {s.name}" for s in self._sensors)]
                raise UnityError(
                    f"Agent {rows.ids[row]} of {self.name} sent {values[(row, *place)]} as {where[index]}. "
                    "Look in the scene for a division by zero, or for physics that has blown up."
                )


def _usual_agent(messages: list[bytes], contents: list[bytes], options: int) -> re.Pattern[bytes] | None:
    """Matches an agent whose observations differ from `messages` in their floats alone, or else all that is left.

    Parsing field by field costs over ten times as much.
    """
    parts = [
        rb"\x0a(%b)(" % _VARINT,
        rb"(?:\x3d(.{4}))?(\x40\x01)?(\x48\x01)?(?:\x50(%b))?" % _VARINT,
        rb"(?:%b([\x00\x01]{%d}))?" % (re.escape(wire.heading(11, options)), options),
    ]
    for message, content in zip(messages, contents):
        floats = wire.sized(4, wire.sized(1, content))
        if message.count(floats) != 1:
            return None
        before, _, after = message.partition(floats)
        before = wire.heading(_OBSERVATIONS, len(message)) + before + floats[: len(floats) - len(content)]
        parts.append(b"%b(.{%d})%b" % (re.escape(before), len(content), re.escape(after)))
    parts.append(rb"(?:\x70(%b))?(?:\x7d(.{4}))?)|(.).*" % _VARINT)
    return re.compile(b"".join(parts), re.DOTALL)


@lru_cache(1 << 14)
def _integer(varint: bytes) -> int:
    return wire.as_int32(wire.read_varint(varint)[0]) if varint else 0


def _integers(column: Sequence[bytes]) -> np.ndarray:
    return np.fromiter(map(_integer, column), np.int64, len(column))


def _floats(column: Sequence[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray().join([value or _ZERO for value in column]), "<f4")


def _flags(column: Sequence[bytes], count: int) -> np.ndarray:
    return np.fromiter(map(bool, column), bool, count) if any(column) else np.zeros(count, bool)
