"""A compact record of the calls made to an environment, and of what they returned."""

import json
import math
import struct
import zlib
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np

Form = tuple[Any, ...]
"""The types and shapes in a value. A tape lists each form once, and holds only the numbers of each call."""
Position = tuple[int, int]
"""How many bytes of calls, and how many results, come before a moment."""

STEP, RESET, LOOK, DRAW, GAP = "step", "reset", ":look", ":draw", ":gap"
NUMBERS = frozenset({int, float, np.float32, np.float64, np.int32, np.int64})
_CODE = struct.Struct("<H")
_PYTHON_NUMBERS = {"int": struct.Struct("<q"), "float": struct.Struct("<d")}
_SEQUENCES = {"tuple": tuple, "list": list}
_NOTHING = ("same", None)
_MAX_FORMS = 4096


class Tape:
    """`calls` holds a code and the arguments' bytes for each call; `results` a number for each step and look."""

    def __init__(self) -> None:
        self.calls, self.results = bytearray(), array("d")
        self._codes: dict[tuple[str, Form], bytes] = {(GAP, _NOTHING): _CODE.pack(0)}

    @property
    def end(self) -> Position:
        return len(self.calls), len(self.results)

    def size_from(self, start: Position) -> int:
        return len(self.calls) - start[0] + self.results.itemsize * (len(self.results) - start[1])

    def entry(self, name: str, arguments: Any) -> bytes | None:
        """What stands for a call in `calls`; None if its arguments are not data."""
        if arguments is None and (code := self._codes.get((name, _NOTHING))):
            return code
        parts: list[bytes] = []
        try:
            key = name, _flatten(arguments, parts)
        except (TypeError, struct.error, RecursionError):
            return None
        if key not in self._codes:
            if len(self._codes) >= _MAX_FORMS:
                return None
            self._codes[key] = _CODE.pack(len(self._codes))
        return b"".join([self._codes[key], *parts])

    def add(self, name: str, arguments: Any = None) -> None:
        self.calls += self.entry(name, arguments) or _CODE.pack(0)

    def read(self, start: Position, stop: Position) -> Iterator[tuple[str, Any]]:
        """The name and arguments of each call."""
        forms, reader = list(self._codes), _Reader(bytes(self.calls[start[0] : stop[0]]))
        while reader.offset < len(reader.data):
            name, form = forms[_CODE.unpack(reader.take(_CODE.size))[0]]
            yield name, reader.value(form)

    def drop_before(self, start: Position) -> None:
        del self.calls[: start[0]], self.results[: start[1]]

    def begins_with(self, other: "Tape") -> bool:
        same_forms = list(other._codes) == list(self._codes)[: len(other._codes)]
        same_results = self.results[: len(other.results)].tobytes() == other.results.tobytes()
        return same_forms and same_results and self.calls.startswith(other.calls)

    def as_data(self) -> dict[str, Any]:
        return {"forms": json.dumps(list(self._codes)), "calls": bytes(self.calls), "results": self.results.tobytes()}

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> "Tape":
        tape = cls()
        tape._codes = {key: _CODE.pack(code) for code, key in enumerate(_tuples(json.loads(data["forms"])))}
        tape.calls += data["calls"]
        tape.results.frombytes(data["results"])
        return tape


def code_of(entry: bytes) -> bytes:
    """The start of an entry, which is the same for all calls of one form."""
    return entry[: _CODE.size]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if type(value) is list else value


def _flatten(value: Any, parts: list[bytes]) -> Form:
    kind = type(value)
    if value is None or kind in (str, bool):
        return "same", value
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufc":
        parts.append(value.tobytes())
        return "array" if kind is np.ndarray else "scalar", value.dtype.str, value.shape
    if kind in (int, float):
        parts.append(_PYTHON_NUMBERS[kind.__name__].pack(value))
        return (kind.__name__,)
    if kind in (tuple, list):
        return kind.__name__, *[_flatten(item, parts) for item in value]
    if isinstance(value, dict):
        return "dict", *[_flatten(item, parts) for item in value.items()]
    raise TypeError(f"a {kind.__name__} is not data")


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data, self.offset = data, 0

    def take(self, size: int) -> bytes:
        self.offset += size
        return self.data[self.offset - size : self.offset]

    def value(self, form: Form) -> Any:
        kind, *rest = form
        if kind == "same":
            return rest[0]
        if kind in ("array", "scalar"):
            dtype = np.dtype(rest[0])
            numbers = np.frombuffer(self.take(dtype.itemsize * math.prod(rest[1])), dtype).reshape(rest[1])
            return numbers.copy() if kind == "array" else numbers[()]
        if kind in _PYTHON_NUMBERS:
            return _PYTHON_NUMBERS[kind].unpack(self.take(8))[0]
        items = [self.value(part) for part in rest]
        return dict(items) if kind == "dict" else _SEQUENCES[kind](items)


def digest(value: Any, start: int = 0) -> int:
    """A checksum of an observation that is the same in every process."""
    if type(value) is np.ndarray and not value.dtype.hasobject:
        return zlib.crc32(value.tobytes(), start)
    if isinstance(value, (tuple, list, np.ndarray, dict)):
        parts = value.flat if isinstance(value, np.ndarray) else value
        for part in value.values() if isinstance(value, dict) else parts:
            start = digest(part, start)
        return start
    numbers = np.asarray(value)
    return start if numbers.dtype.hasobject else zlib.crc32(numbers.tobytes(), start)


def reward_number(reward: Any) -> float:
    """A reward, or a checksum of a vector environment's rewards."""
    return float(reward) if type(reward) in NUMBERS else digest(reward)
