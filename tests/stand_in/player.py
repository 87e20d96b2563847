"""The player's side of the conversation."""

import struct
import uuid
import zlib

import grpc

from tests.stand_in.schema import proto

METHOD = "/communicator_objects.UnityToExternalProto/Exchange"
ENGINE = "e951342c-4f7e-11ea-b238-784f4387d1f7"
PARAMETERS = "534c891e-810f-11ea-a9d0-822485860400"
STATS = "a1d8f7b7-cec8-50f9-b78b-d3e165a78520"
FLOAT_PROPERTIES = "60ccf7d0-4f7e-11ea-b238-784f4387d1f7"
_STEP, _RESET = 0, 1


class Scene:
    """`reset` and `step` return the agents of the next message, as (behavior, `proto.Agent`'s fields), or None to quit.

    :ivar behaviors: continuous actions and branches, by name.
    :ivar has_old_actions: whether it is from before actions could be of both kinds.
    """

    behaviors = {}
    communication_version, package_version = "1.5.0", "3.0.0"
    has_old_actions = False
    outbox = b""

    def note(self, kind, value):
        """For the player's log."""

    def start(self, seed):
        """Between the first call and the second."""

    def hear(self, channel, payload):
        """A side channel's message."""

    def say(self, channel, payload):
        self.outbox += uuid.UUID(channel).bytes_le + struct.pack("<i", len(payload)) + payload

    def reset(self):
        raise NotImplementedError

    def step(self, actions):
        """:param actions: (continuous, discrete), by (behavior, id)."""
        raise NotImplementedError


def text(value):
    return struct.pack("<i", len(value)) + value.encode()


def floats(values, shape=None, **fields):
    return dict(shape=shape or [len(values)], floats=dict(values=values), **fields)


def png(rows):
    """An RGB file, from rows of [red, green, blue] pixels."""

    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    pixels = b"".join(bytes([0, *(value for pixel in row for value in pixel)]) for row in rows)
    header = struct.pack(">IIBBBBB", len(rows[0]), len(rows), 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + header) + chunk(b"IDAT" + zlib.compress(pixels)) + chunk(b"IEND")


def dial(port, host="localhost"):
    """As Unity does, it keeps gRPC's limit on what it receives."""
    options = [("grpc.enable_http_proxy", 0), ("grpc.initial_reconnect_backoff_ms", 100)]
    return grpc.insecure_channel(f"{host}:{port}", options)


def play(scene, port, host="localhost"):
    with dial(port, host) as channel:
        call = channel.unary_unary(METHOD, proto.Message.SerializeToString, proto.Message.FromString)
        try:
            _converse(scene, call)
        except grpc.RpcError as error:
            scene.note("end", error.code().name)


def _converse(scene, call):
    hello = proto.Message(header=dict(status=200))
    start = hello.output.start
    start.name, start.package_version = "stand-in", scene.package_version
    start.communication_version = scene.communication_version
    for field in start.capabilities.DESCRIPTOR.fields:
        setattr(start.capabilities, field.name, field.name == "base" or not scene.has_old_actions)
    answer = call(hello)
    if answer.header.status == 200:
        welcome = answer.input.start
        scene.note("welcome", {name: getattr(welcome, name) for name in ("seed", "package_version", "num_areas")})
        scene.start(welcome.seed)
        answer = call(proto.Message(header=dict(status=200)))
    announced, asking = [], {}
    while answer.header.status == 200 and answer.input.step.command in (_STEP, _RESET):
        command = answer.input.step
        _read_frames(scene, command.side_channel)
        agents = scene.reset() if command.command == _RESET else scene.step(_actions(scene, command, asking))
        if agents is None:
            call(proto.Message(header=dict(status=400)))
            break
        message, asking = _report(scene, agents, announced)
        answer = call(message)
    scene.note("end", "goodbye")


def _read_frames(scene, data):
    while data:
        channel, (size,) = str(uuid.UUID(bytes_le=data[:16])), struct.unpack("<i", data[16:20])
        payload, data = data[20 : 20 + size], data[20 + size :]
        scene.note("heard", [channel, payload.hex()])
        scene.hear(channel, payload)


def _actions(scene, command, asking):
    sent = {entry.key: entry.value.actions for entry in command.entries}
    actions = {}
    for behavior, ids in asking.items():
        for agent, action in zip(ids, sent.get(behavior, []), strict=True):
            if not scene.has_old_actions:
                actions[behavior, agent] = list(action.continuous), list(action.discrete)
            elif scene.behaviors[behavior][0]:
                actions[behavior, agent] = list(action.old), []
            else:
                actions[behavior, agent] = [], [int(value) for value in action.old]
    return actions


def _report(scene, agents, announced):
    """Unity keeps an entry for every behavior that it has had, with agents or without."""
    message = proto.Message(header=dict(status=200))
    for name, _ in agents:
        if name not in announced:
            announced.append(name)
            continuous, branches = scene.behaviors[name]
            behavior = message.output.start.behaviors.add(name=name, is_training=True)
            if scene.has_old_actions:
                behavior.old_is_continuous = int(continuous > 0)
                behavior.old_sizes.extend(branches or [continuous])
            else:
                behavior.spec.continuous, behavior.spec.discrete = continuous, len(branches)
                behavior.spec.branches.extend(branches)
    step = message.output.step
    step.side_channel, scene.outbox = scene.outbox, b""
    step.SetInParent()
    lists = {name: step.entries.add(key=name, value={}).value.agents for name in announced}
    asking = {}
    for name, fields in agents:
        agent = lists[name].add(**fields)
        if not agent.done:
            asking.setdefault(name, []).append(agent.id)
    return message, asking
