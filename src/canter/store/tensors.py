"""Arrays and tensors as one safetensors stream.

The safetensors library goes through a path or one `bytes` object, which would double the memory that a large model
takes to save or load. The layout is a length, a JSON header and the raw values, so it is streamed here instead.
"""

import functools
import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np
import torch

Array = np.ndarray | torch.Tensor

_CHUNK = 1 << 22
_ROOM = "room for "
_CODES = {
    "bool": "BOOL",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e5m2": "F8_E5M2",
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


@dataclass(frozen=True, eq=False)
class PartlyFilled:
    """An array of which only the first `rows` are written. It is read back whole, with zeros in the others."""

    array: np.ndarray
    rows: int


def torch_dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@functools.lru_cache(64)
def _code_of(dtype: torch.dtype | np.dtype) -> str | None:
    return _CODES.get(str(dtype).removeprefix("torch."))


class TensorWriter:
    """Collects arrays, without copying them, and then writes them out."""

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}
        self._views: dict[Hashable, str] = {}
        self._metadata: dict[str, str] = {}

    def add_partly_filled(self, name: str, value: PartlyFilled) -> str:
        name = self.add(name, value.array[: value.rows])
        self._metadata[_ROOM + name] = str(value.array.nbytes)
        return name

    def add(self, name: str, array: Array) -> str:
        """Return the entry's name: that of an earlier one, if this is the same view of the same tensor memory."""
        name = name.encode("ascii", "backslashreplace").decode()
        while name in self._arrays or name == "__metadata__":
            name = f"{name}#{len(self._arrays)}"
        if isinstance(array, torch.Tensor) and array.numel():  # a shared extractor is in a state dict three times
            layout = (array.shape, array.stride(), array.dtype, array.is_conj(), array.is_neg())
            name = self._views.setdefault((array.device, array.data_ptr(), layout), name)
        self._arrays.setdefault(name, array)
        return name

    def write(self, stream: IO[bytes]) -> None:
        header: dict[str, Any] = {"__metadata__": self._metadata} if self._metadata else {}
        offset = 0
        for name, array in self._arrays.items():
            code = _code_of(array.dtype)
            shape = list(array.shape) if code else [array.nbytes]  # any other dtype goes as its bytes
            header[name] = {"dtype": code or "U8", "shape": shape, "data_offsets": [offset, offset + array.nbytes]}
            offset += array.nbytes
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        for array in self._arrays.values():
            if array.nbytes:
                raw = _bytes_of(array)
                for start in range(0, len(raw), _CHUNK):
                    stream.write(raw[start : start + _CHUNK].data)


def _bytes_of(array: Array) -> np.ndarray:
    if isinstance(array, torch.Tensor) and array.dtype is torch.float32:  # the usual case, in fewer calls
        array = array.numpy(force=True)
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


class Entries(NamedTuple):
    """One flat uint8 tensor for each entry, and the names of those that are longer than what the file holds."""

    tensors: dict[str, torch.Tensor]
    padded: set[str]


def spans_of(header: dict[str, Any], size: int) -> dict[str, int]:
    """Each entry's length, in the order in which they fill the ``size`` bytes that follow the header."""
    spans = sorted((entry["data_offsets"], name) for name, entry in header.items() if name != "__metadata__")
    lengths, position = {}, 0
    for (begin, end), name in spans:
        if not (type(begin) is type(end) is int and position == begin <= end <= size):
            raise ValueError(f"the tensor {name!r} does not lie where the header says")
        lengths[name], position = end - begin, end
    if position != size:
        raise ValueError("there are bytes after the last tensor")
    return lengths


def read_entries(stream: IO[bytes], header: dict[str, Any], size: int, padded: bool) -> Entries:
    """Read the ``size`` bytes that follow the header.

    :param padded: give each `PartlyFilled` array its whole size. Otherwise a file gets no more memory than it fills.
    """
    rooms = header.get("__metadata__", {}) if padded else {}
    entries = Entries({}, set())
    for name, length in spans_of(header, size).items():
        if (room := int(rooms.get(_ROOM + name, 0))) > length:
            tensor = torch.from_numpy(np.zeros(room, np.uint8))  # NumPy's zeros take no memory until they are written
            entries.padded.add(name)
        else:
            tensor = _empty(length)
        entries.tensors[name], view = tensor, tensor.numpy()[:length].data
        for start in range(0, length, _CHUNK):
            part = view[start : start + _CHUNK]
            part[:] = stream.read(len(part))
    return entries


def _empty(size: int) -> torch.Tensor:
    try:
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    except RuntimeError as error:
        raise MemoryError(f"a tensor has {size:,} bytes") from error
