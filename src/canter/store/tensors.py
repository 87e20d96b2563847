"""Arrays and tensors as one safetensors stream.

The safetensors library goes through a path or one `bytes` object, which would double the memory that a large model
takes to save or load. The layout is a length, a JSON header and the raw values, so it is streamed here instead.
"""

import json
from collections.abc import Hashable
from dataclasses import dataclass
from typing import IO, Any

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
            code = _CODES.get(torch_dtype_name(array.dtype) if isinstance(array, torch.Tensor) else str(array.dtype))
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
    if isinstance(array, np.ndarray):
        return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    dense = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def read_entries(stream: IO[bytes], header: dict[str, Any], size: int, padded: bool) -> dict[str, torch.Tensor]:
    """Read the ``size`` bytes that follow the header, as one flat uint8 tensor for each entry.

    :param padded: give each `PartlyFilled` array its whole size. Otherwise a file gets no more memory than it fills.
    """
    rooms = header.get("__metadata__", {}) if padded else {}
    spans = sorted((entry["data_offsets"], name) for name, entry in header.items() if name != "__metadata__")
    entries, position = {}, 0
    for (begin, end), name in spans:
        if not position == begin <= end <= size:
            raise ValueError(f"the tensor {name!r} does not lie where the header says")
        if _ROOM + name in rooms:  # NumPy's zeros take no memory until they are written
            entries[name] = torch.from_numpy(np.zeros(max(int(rooms[_ROOM + name]), end - begin), np.uint8))
        else:
            entries[name] = torch.empty(end - begin, dtype=torch.uint8, device="cpu")
        view = entries[name].numpy()[: end - begin].data
        for start in range(0, len(view), _CHUNK):
            part = view[start : start + _CHUNK]
            part[:] = stream.read(len(part))
        position = end
    if position != size:  # the zip checksum is only verified at the last byte
        raise ValueError("there are bytes after the last tensor")
    return entries
