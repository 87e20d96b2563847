"""Side channels: what travels with the observations and actions. The class and method names are ML-Agents'."""

import struct
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from canter.academy.samplers import Constant, Gaussian, Sampler, Uniform
from canter.academy.settings.schema import EngineSettings
from canter.academy.unity.errors import DamagedMessage, UnityError
from canter.academy.world import Stat

ENGINE = uuid.UUID("e951342c-4f7e-11ea-b238-784f4387d1f7")
PARAMETERS = uuid.UUID("534c891e-810f-11ea-a9d0-822485860400")
STATS = uuid.UUID("a1d8f7b7-cec8-50f9-b78b-d3e165a78520")
FLOAT_PROPERTIES = uuid.UUID("60ccf7d0-4f7e-11ea-b238-784f4387d1f7")
_FRAME = struct.Struct("<16si")
_AGGREGATIONS: tuple[Any, ...] = ("mean", "latest", "sum", "histogram")


class OutgoingMessage:
    """Values for a channel's other end to read, in the same order."""

    def __init__(self) -> None:
        self.buffer = bytearray()

    def _write(self, code: str, value: Any, kind: str) -> None:
        try:
            self.buffer += struct.pack(code, value)
        except (struct.error, OverflowError):
            raise UnityError(f"{value!r} cannot be sent to Unity as {kind}.") from None

    def write_bool(self, b: bool) -> None:
        self._write("<?", b, "a bool")

    def write_int32(self, i: int) -> None:
        self._write("<i", i, "a 32-bit integer")

    def write_float32(self, f: float) -> None:
        self._write("<f", f, "a 32-bit float")

    def write_float32_list(self, float_list: Sequence[float]) -> None:
        self.write_int32(len(float_list))
        for value in float_list:
            self.write_float32(value)

    def write_string(self, s: str) -> None:
        if not s.isascii():
            raise UnityError(f"{s!r} cannot be sent to Unity, whose side channels take only ASCII text.")
        self.write_int32(len(s))
        self.buffer += s.encode()

    def set_raw_bytes(self, buffer: bytes | bytearray) -> None:
        """In place of all that has been written."""
        self.buffer = bytearray(buffer)


class IncomingMessage:
    """Values from a channel's other end. Once they have all been read, each method gives its `default_value`."""

    def __init__(self, buffer: bytes, offset: int = 0) -> None:
        self.buffer, self.offset = buffer, offset

    def _has_more(self) -> bool:
        return self.offset < len(self.buffer)

    def _take(self, size: int) -> bytes:
        if not 0 <= size <= len(self.buffer) - self.offset:
            raise DamagedMessage(f"a side channel's message has no {size:,} bytes at byte {self.offset}")
        self.offset += size
        return bytes(self.buffer[self.offset - size : self.offset])

    def read_bool(self, default_value: bool = False) -> bool:
        return self._take(1) != b"\0" if self._has_more() else default_value

    def read_int32(self, default_value: int = 0) -> int:
        return struct.unpack("<i", self._take(4))[0] if self._has_more() else default_value

    def read_float32(self, default_value: float = 0.0) -> float:
        return struct.unpack("<f", self._take(4))[0] if self._has_more() else default_value

    def read_float32_list(self, default_value: list[float] | None = None) -> list[float]:
        if not self._has_more():
            return default_value or []
        return [value for (value,) in struct.iter_unpack("<f", self._take(4 * self.read_int32()))]

    def read_string(self, default_value: str = "") -> str:
        return self._take(self.read_int32()).decode(errors="replace") if self._has_more() else default_value

    def get_raw_bytes(self) -> bytearray:
        return bytearray(self.buffer)


class SideChannel(ABC):
    """The Python end of a channel of your own. The scene registers the other end under the same id."""

    def __init__(self, channel_id: uuid.UUID) -> None:
        self._channel_id = channel_id
        self.message_queue: list[bytearray] = []

    @property
    def channel_id(self) -> uuid.UUID:
        return self._channel_id

    def queue_message_to_send(self, msg: OutgoingMessage) -> None:
        """It goes to every player, with the next reset or step."""
        self.message_queue.append(bytearray(msg.buffer))

    @abstractmethod
    def on_message_received(self, msg: IncomingMessage) -> None:
        """Called during `reset` or `step`, in the caller's thread."""


class RawBytesChannel(SideChannel):
    def __init__(self, channel_id: uuid.UUID) -> None:
        super().__init__(channel_id)
        self._received: list[bytes] = []

    def on_message_received(self, msg: IncomingMessage) -> None:
        self._received.append(bytes(msg.buffer))

    def get_and_clear_received_messages(self) -> list[bytes]:
        received, self._received = self._received, []
        return received

    def send_raw_data(self, data: bytes | bytearray) -> None:
        self.message_queue.append(bytearray(data))


class FloatPropertiesChannel(SideChannel):
    """Named numbers that either end may set."""

    def __init__(self, channel_id: uuid.UUID | None = None) -> None:
        super().__init__(channel_id or FLOAT_PROPERTIES)
        self._values: dict[str, float] = {}
        self._sent: dict[str, bytearray] = {}

    def on_message_received(self, msg: IncomingMessage) -> None:
        key = msg.read_string()
        self._values[key] = msg.read_float32()

    def set_property(self, key: str, value: float) -> None:
        message = OutgoingMessage()
        message.write_string(key)
        message.write_float32(value)
        self.queue_message_to_send(message)
        self._values[key], self._sent[key] = value, message.buffer

    def get_property(self, key: str) -> float | None:
        return self._values.get(key)

    def list_properties(self) -> list[str]:
        return list(self._values)

    def get_property_dict_copy(self) -> dict[str, float]:
        return dict(self._values)

    def messages_for_new_player(self) -> list[bytearray]:
        """What a restarted player has missed. A channel of your own may have this method too."""
        return list(self._sent.values())


def frames(channel: uuid.UUID, payloads: Iterable[bytes | bytearray]) -> bytes:
    return b"".join(_FRAME.pack(channel.bytes_le, len(payload)) + payload for payload in payloads)


def read_frames(data: bytes) -> Iterator[tuple[uuid.UUID, IncomingMessage]]:
    whole = IncomingMessage(data)
    while whole._has_more():
        channel, size = _FRAME.unpack(whole._take(_FRAME.size))
        yield uuid.UUID(bytes_le=channel), IncomingMessage(whole._take(size))


def engine_frames(engine: EngineSettings) -> bytes:
    settings: list[list[Any]] = [
        [engine.width, engine.height],
        [engine.quality_level],
        [engine.time_scale],
        [engine.target_frame_rate],
        [engine.capture_frame_rate],
    ]
    messages = [OutgoingMessage() for _ in settings]
    for kind, (message, values) in enumerate(zip(messages, settings)):
        message.write_int32(kind)
        for value in values:
            (message.write_float32 if kind == 2 else message.write_int32)(value)
    return frames(ENGINE, [message.buffer for message in messages])


def parameter_frame(name: str, sampler: Sampler, seed: int) -> bytes:
    """Unity draws the values itself, with `seed`."""
    message = OutgoingMessage()
    message.write_string(name)
    message.write_int32(not isinstance(sampler, Constant))
    if isinstance(sampler, Constant):
        message.write_float32(sampler.value)
        return frames(PARAMETERS, [message.buffer])
    message.write_int32(seed % 2**31)
    if isinstance(sampler, Uniform | Gaussian):
        message.write_int32(isinstance(sampler, Gaussian))
        pair = (
            (sampler.mean, sampler.st_dev) if isinstance(sampler, Gaussian) else (sampler.min_value, sampler.max_value)
        )
        for value in pair:
            message.write_float32(value)
    else:
        message.write_int32(2)
        message.write_float32_list([end for interval in sampler.intervals for end in interval])
    return frames(PARAMETERS, [message.buffer])


def read_stat(message: IncomingMessage) -> Stat:
    key, value, aggregation = message.read_string(), message.read_float32(), message.read_int32()
    if not 0 <= aggregation < len(_AGGREGATIONS):
        raise DamagedMessage(f"the statistic {key} has the unknown aggregation {aggregation}")
    return Stat(key, value, _AGGREGATIONS[aggregation])
