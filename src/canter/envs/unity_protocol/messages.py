"""The messages of Unity's communicator, version 1.5.0, down to the lists of agents. Nothing here needs gRPC."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from canter.envs.unity_protocol import wire
from canter.envs.unity_protocol.errors import DamagedMessage
from canter.envs.unity_protocol.wire import Fields

COMMUNICATION_VERSION = "1.5.0"
MOST_ACTIONS = 1 << 16
"""Of one behavior: its continuous actions and the options of all its branches."""
_TRAINER_VERSION = "1.1.0"
_TRAINER_VERSION_FOR_1_0 = "0.16.1"
"""Late 1.0.x packages refuse a trainer above 0.25."""
_CAPABILITIES = (1, 2, 3, 4, 6, 7)
"""All but training analytics."""
_OK, _GOODBYE = 200, 400
_RESET = 1


class Hello(NamedTuple):
    """What a player says of itself in its first call."""

    communication_version: str
    package_version: str


class ActionLayout(NamedTuple):
    continuous: int
    branches: tuple[int, ...]


class Output(NamedTuple):
    """One call from a player.

    :param announced: the behaviors that it has not named before.
    :param agents: by behavior, a run of AgentInfo messages. None if the call is part of the handshake.
    """

    is_leaving: bool
    hello: Hello | None
    announced: dict[str, ActionLayout]
    agents: dict[str, bytes] | None
    side_channel: bytes


def read_output(data: bytes) -> Output:
    message = Fields(data)
    if not message.has(1):
        raise DamagedMessage("it has no header")
    output = message.message(2)
    step, hello, announced = output.message(1), None, {}
    if output.has(2):
        start = output.message(2)
        announced = dict(map(read_behavior, start.repeated(5)))
        hello = None if output.has(1) else Hello(start.text(2), start.text(7))
    agents = {entry.text(1): entry.joined(2) for entry in map(Fields, step.repeated(2))} if output.has(1) else None
    return Output(message.message(1).integer(1) != _OK, hello, announced, agents, step.blob(3))


def read_behavior(data: bytes) -> tuple[str, ActionLayout]:
    """A BrainParameters message: the behavior's name with its team, and its actions."""
    fields = Fields(data)
    name, spec = fields.text(7), fields.message(9)
    continuous, branches = spec.integer(1), spec.integers(3)
    if not continuous and not spec.integer(2):  # from before actions could be of both kinds
        sizes = fields.integers(3)
        continuous, branches = (sum(sizes[:1]), ()) if fields.integer(6) else (0, sizes)
    if continuous < 0 or min(branches, default=1) < 1 or continuous + sum(branches) > MOST_ACTIONS:
        raise DamagedMessage(
            f"behavior {name} has {continuous} continuous actions and branches of {list(branches[:20])}. Each branch "
            f"needs a size of at least 1, and there may be {MOST_ACTIONS:,} actions and options in all"
        )
    return name, ActionLayout(continuous, branches)


def _message(status: int, unity_input: bytes | None = None) -> bytes:
    return wire.sized(1, wire.integer(1, status)) + (b"" if unity_input is None else wire.sized(3, unity_input))


GOODBYE = _message(_GOODBYE)
_HEADER = _message(_OK)


def welcome(hello: Hello, seed: int, num_areas: int) -> bytes:
    """The answer to a player's first call."""
    version = _TRAINER_VERSION_FOR_1_0 if hello.package_version.startswith("1.0.") else _TRAINER_VERSION
    parts = [
        wire.integer(1, seed),
        wire.sized(2, COMMUNICATION_VERSION.encode()),
        wire.sized(3, version.encode()),
        wire.sized(4, b"".join(wire.integer(number, 1) for number in _CAPABILITIES)),
        wire.integer(5, num_areas),
    ]
    return _message(_OK, wire.sized(2, b"".join(parts)))


def reset_command(side_channel: bytes) -> bytes:
    return _command(wire.integer(4, _RESET), side_channel)


def step_command(actions: Mapping[str, bytes], side_channel: bytes) -> bytes:
    """:param actions: by behavior, from `write_actions`."""
    entries = [wire.sized(1, wire.sized(1, name.encode()) + wire.sized(2, each)) for name, each in actions.items()]
    return _command(b"".join(entries), side_channel)


def _command(content: bytes, side_channel: bytes) -> bytes:
    return _HEADER + wire.sized(3, wire.sized(1, content + wire.sized(5, side_channel) if side_channel else content))


def write_actions(continuous: np.ndarray, discrete: np.ndarray) -> np.ndarray:
    """An AgentAction message in each row of a uint8 array, from float32 and integer arrays `[agent, action]`.

    All rows have one length, since the format allows a number to take more bytes than it needs.
    """
    floats = np.ascontiguousarray(continuous, "<f4").view(np.uint8)
    legacy, choices = floats, discrete
    if discrete.shape[1]:
        legacy = np.concatenate([continuous, discrete], axis=1, dtype="<f4").view(np.uint8)
        if discrete.size and discrete.max() > 0x7F:
            groups = [discrete & 0x7F | 0x80, discrete >> 7 & 0x7F | 0x80, discrete >> 14]
            choices = np.stack(groups, axis=2).reshape(len(discrete), -1)
    blank, places = b"", []
    for number, content in ((1, legacy), (6, floats), (7, choices)):
        if width := content.shape[1]:
            blank += wire.heading(number, width)
            places.append((len(blank), content))
            blank += bytes(width)
    start = wire.heading(1, len(blank))
    rows = np.frombuffer(bytearray(start + blank) * len(floats), np.uint8).reshape(-1, len(start) + len(blank))
    for place, content in places:
        rows[:, len(start) + place :][:, : content.shape[1]] = content
    return rows
