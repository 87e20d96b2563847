"""NumPy's arrays and torch's tensors, from the arguments that they are pickled with."""

import io
import math
import re
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch

from canter.store.errors import ArchiveError
from canter.store.limits import Allowance
from canter.store.pickled.parse import Call, Name, called, parse, read_exactly
from canter.store.zips import Members

Storages = Callable[[str], bytearray]
"""Gives the bytes of a storage by its key."""

_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {"Float": torch.float32, "Double": torch.float64, "Half": torch.float16, "BFloat16": torch.bfloat16}
_STORAGE_TYPES |= {"Long": torch.int64, "Int": torch.int32, "Short": torch.int16, "Char": torch.int8}
_STORAGE_TYPES |= {"Byte": torch.uint8, "Bool": torch.bool}


def read_dtype(node: Any) -> np.dtype:
    """Of the state only the byte order is read: its flags could have NumPy take bytes for pointers."""
    code, order = node.args[0], node.state[1] if node.state else "="
    plain = type(code) is type(order) is str and re.fullmatch(r"[<>|=][biufcSUO][1-9]\d{0,5}", order + code)
    if called(node) != "numpy.dtype" or not plain:
        raise ArchiveError("it has an array of something other than numbers, strings or objects")
    return np.dtype(object if code[0] == "O" else order + code)


def read_array(data: Any, dtype: np.dtype, shape: Any, order: str) -> np.ndarray:
    """An array on the memory of `data`, or of the objects in it."""
    if dtype.hasobject != isinstance(data, list):
        raise ValueError("an array's contents are not of its type")
    flat = np.fromiter(data, object, len(data)) if dtype.hasobject else np.frombuffer(data, dtype)
    array = flat.astype(dtype.newbyteorder("="), copy=False).reshape(whole_numbers(shape), order=order)  # type: ignore[call-overload]
    if math.prod(filter(None, array.shape)) > max(array.size, 1 << 16):  # it can still be looped over
        raise ValueError(f"an empty array has the shape {array.shape}")
    return array


def whole_numbers(values: Any) -> tuple[int, ...]:
    if not (type(values) is tuple and len(values) <= 64 and all(type(n) is int and n >= 0 for n in values)):
        raise ValueError("a shape is not a few whole numbers")
    return values


def read_storage(node: Call, storages: Storages) -> torch.Tensor:
    """A flat tensor on the CPU, whichever device it was saved from."""
    _, kind, key, *_ = node.args
    dtype = _STORAGE_TYPES[kind.name.removesuffix("Storage")]
    data = storages(str.__str__(key))
    return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype, device="cpu")


def parse_torch_file(stream: IO[bytes], allowance: Allowance) -> tuple[Any, Storages]:
    """What torch.save wrote: a zip since torch 1.6, and before that a run of pickles and storages."""
    is_zip = stream.read(2) == b"PK"
    stream.seek(0)
    return _parse_zip(stream, allowance) if is_zip else _parse_run(stream, allowance)


def _parse_zip(stream: IO[bytes], allowance: Allowance) -> tuple[Any, Storages]:
    members, contents = Members(stream, allowance.size), {}
    for name, size in members.sizes.items():
        allowance.spend(size)
        with members.open(name) as member:
            contents[name.partition("/")[2]] = read_exactly(member, size)
    if contents.get("byteorder", b"little") != b"little":
        raise ArchiveError("its tensors were saved on a big-endian machine")
    return parse(io.BytesIO(contents["data.pkl"]), allowance), lambda key: contents[f"data/{key}"]


def _parse_run(stream: IO[bytes], allowance: Allowance) -> tuple[Any, Storages]:
    if parse(stream, allowance) != _TORCH_MAGIC:
        raise ArchiveError("it is a pickle that torch.save did not write")
    _version, _system, root, keys = (parse(stream, allowance) for _ in range(4))
    widths, contents = _storage_widths(root), {}
    for key in map(str.__str__, keys.items):
        count = int.from_bytes(stream.read(8), "little") * widths[key]
        allowance.spend(count)
        contents[key] = read_exactly(stream, count)
    return root, contents.__getitem__


def _storage_widths(root: Any) -> dict[str, int]:
    """The old format counts each storage in items, whose size only the tree knows."""
    widths, pending, seen = {}, [root], set()
    while pending:
        if not isinstance(node := pending.pop(), Call | tuple) or id(node) in seen:
            continue
        seen.add(id(node))
        if isinstance(node, tuple):
            pending += node
        elif called(node) == "torch.<storage>" and isinstance(kind := node.args[1], Name):
            widths[str.__str__(node.args[2])] = _STORAGE_TYPES[kind.name.removesuffix("Storage")].itemsize
        else:
            pending += [node.args, node.state, *node.items]
    return widths
