"""Protocol Buffers' wire format, as far as Unity's messages use it."""

import struct
from functools import lru_cache
from typing import Any

from canter.envs.unity_protocol.errors import DamagedMessage

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
_WIDTHS = {FIXED64: 8, FIXED32: 4}
_LONGEST_VARINT = 10


def read_varint(data: bytes, start: int = 0) -> tuple[int, int]:
    """The number at `start`, and where the next thing begins."""
    value = 0
    for count, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    raise DamagedMessage(f"the number at byte {start} has no end")


def as_int32(value: int) -> int:
    return (value + 2**31) % 2**32 - 2**31


class Fields:
    """One level of a message. Fields that nobody asks for are skipped, and one that is absent reads as zero."""

    __slots__ = ("_found",)

    def __init__(self, data: bytes) -> None:
        found: dict[int, list[Any]] = {}
        at, end = 0, len(data)
        value: Any
        while at < end:
            if (tag := data[at]) < 0x80:
                at += 1
            else:
                tag, at = read_varint(data, at)
            kind = tag & 7
            if tag < 8 or kind not in (VARINT, SIZED, FIXED32, FIXED64):
                raise DamagedMessage(f"byte {at - 1} does not begin a field")
            if kind in _WIDTHS:
                value = _WIDTHS[kind]
            elif at < end and (value := data[at]) < 0x80:
                at += 1
            else:
                value, at = read_varint(data, at)
            if kind != VARINT:
                if value > end - at:
                    raise DamagedMessage(f"field {tag >> 3} should have {value:,} bytes, and only {end - at:,} remain")
                value, at = data[at : at + value], at + value
            if tag in found:
                found[tag].append(value)
            else:
                found[tag] = [value]
        self._found = found

    def _all(self, number: int, kind: int) -> list[Any]:
        return self._found.get(number << 3 | kind, [])

    def has(self, number: int) -> bool:
        """Whether this message or string is there, though it may be empty."""
        return (number << 3 | SIZED) in self._found

    def integer(self, number: int) -> int:
        values = self._all(number, VARINT)
        return as_int32(values[-1]) if values else 0

    def real(self, number: int) -> float:
        values = self._all(number, FIXED32)
        return struct.unpack("<f", values[-1])[0] if values else 0.0

    def blob(self, number: int) -> bytes:
        values = self._all(number, SIZED)
        return values[-1] if values else b""

    def text(self, number: int) -> str:
        return self.blob(number).decode(errors="replace")

    def repeated(self, number: int) -> list[bytes]:
        return self._all(number, SIZED)

    def joined(self, number: int) -> bytes:
        """A message or a packed list, which the format allows to come in pieces."""
        return b"".join(self._all(number, SIZED))

    def message(self, number: int) -> "Fields":
        return Fields(self.joined(number))

    def integers(self, number: int) -> tuple[int, ...]:
        packed, at, values = self.joined(number), 0, []
        if packed.isascii():
            values, at = list(packed), len(packed)
        while at < len(packed):
            value, at = read_varint(packed, at)
            values.append(as_int32(value))
        return (*values, *map(as_int32, self._all(number, VARINT)))

    def reals(self, number: int) -> bytes:
        """A list of floats, left as little-endian float32."""
        packed = self.joined(number)
        if len(packed) % 4:
            raise DamagedMessage(f"the floats of field {number} take {len(packed):,} bytes")
        return packed + b"".join(self._all(number, FIXED32))


@lru_cache(4096)
def varint(value: int) -> bytes:
    value %= 2**64
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def integer(number: int, value: int) -> bytes:
    return varint(number << 3 | VARINT) + varint(value) if value else b""


def heading(number: int, size: int) -> bytes:
    """What comes before a message, a string or a packed list of `size` bytes."""
    return varint(number << 3 | SIZED) + varint(size)


def sized(number: int, content: bytes) -> bytes:
    return heading(number, len(content)) + content
