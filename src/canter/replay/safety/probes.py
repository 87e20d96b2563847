"""A native loop that asks CPython hundreds of yes-or-no questions in a few microseconds.

Guards are checked on every step of a user's environment, and in Python that took longer than the step. A probe only
says that something is certainly unchanged. When one fails, Python looks at that one thing and decides.
"""

from __future__ import annotations

import collections
import ctypes
import enum
import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.replay import jit
from canter.replay.emit import ENTRY
from canter.replay.target import Target


class Ask(enum.IntEnum):
    WORD = 0
    """Is the word at the address `subject` equal to `answer`?"""
    ENTRY = 1
    """Is the dict's value for the key `detail` the object `answer`, or absent if that is 0?"""
    LENGTH = 2
    """Does the container have `answer` items? This also starts a walk for `NEXT_ITEM`."""
    NEXT_ITEM = 3
    """Are the dict's next key and value the objects `detail` and `answer`?"""
    LIST_ITEM = 4
    ATTRIBUTE = 5
    RESULT = 6
    """Does calling `subject` return the object `answer`?"""
    SKIP = 7
    """Passes over the next `detail` probes if the version at the address `subject` is `answer`, and is not 0."""
    NOTE = 8
    """Has the `SKIP` that is `detail` probes earlier remember the version that it saw."""


Probe = tuple[Ask, int, int, int]
"""(question, subject, detail, answer). Objects are given by `id`, so whoever makes a probe must keep them alive."""

_API = (
    *("PyDict_GetItemWithError", "PyObject_Size", "PyDict_Next", "PyList_GetItem"),
    *("PyObject_GetAttr", "PyObject_CallNoArgs", "Py_DecRef", "PyErr_Clear"),
)


def module_text(target: Target) -> str:
    """`run(table, count)` returns the number, from 1, of the first probe that fails, or 0.

    The table has the addresses of CPython's functions, all from its stable interface, and then the probes.
    """
    convention = target.calling_convention
    functions = "\n".join(
        f"%slot{slot} = getelementptr ptr, ptr %table, i64 {slot}\n%{name} = load ptr, ptr %slot{slot}"
        for slot, name in enumerate(_API)
    )
    fields = "\n".join(
        f"%{name}.at = getelementptr i64, ptr %row, i64 {len(_API) + column}\n%{name} = load i64, ptr %{name}.at"
        for column, name in enumerate(["ask", "subject", "detail", "answer"])
    )
    cases = " ".join(f"i64 {ask.value}, label %{ask.name}" for ask in Ask)
    return f"""
define {convention} i32 @{ENTRY}(ptr %table, i32 %count) nounwind {{
start:
  %position = alloca i64
  %key = alloca i64
  %value = alloca i64
  %seen = alloca i64
  {functions}
  br label %head
head:
  %done = phi i32 [0, %start], [%number, %compare], [%landing, %SKIP], [%number, %NOTE]
  %number = add i32 %done, 1
  %finished = icmp eq i32 %done, %count
  br i1 %finished, label %passed, label %fetch
fetch:
  %row = getelementptr [4 x i64], ptr %table, i32 %done
  {fields}
  switch i64 %ask, label %failed [{cases}]
WORD:
  %address = inttoptr i64 %subject to ptr
  %word = load i64, ptr %address
  br label %compare
ENTRY:
  %entry = call {convention} i64 %PyDict_GetItemWithError(i64 %subject, i64 %detail)
  br label %compare
LENGTH:
  store i64 0, ptr %position
  %length = call {convention} i64 %PyObject_Size(i64 %subject)
  br label %compare
NEXT_ITEM:
  store i64 0, ptr %key
  %more = call {convention} i32 %PyDict_Next(i64 %subject, ptr %position, ptr %key, ptr %value)
  %found = load i64, ptr %key
  %item = load i64, ptr %value
  %same.key = icmp eq i64 %found, %detail
  br i1 %same.key, label %compare, label %failed
LIST_ITEM:
  %element = call {convention} i64 %PyList_GetItem(i64 %subject, i64 %detail)
  br label %compare
ATTRIBUTE:
  %attribute = call {convention} i64 %PyObject_GetAttr(i64 %subject, i64 %detail)
  call {convention} void %Py_DecRef(i64 %attribute)
  br label %compare
RESULT:
  %returned = call {convention} i64 %PyObject_CallNoArgs(i64 %subject)
  call {convention} void %Py_DecRef(i64 %returned)
  br label %compare
SKIP:
  %version.at = inttoptr i64 %subject to ptr
  %version = load i64, ptr %version.at
  store i64 %version, ptr %seen
  %has.version = icmp ne i64 %version, 0
  %same.version = icmp eq i64 %version, %answer
  %untouched = and i1 %has.version, %same.version
  %length32 = trunc i64 %detail to i32
  %leap = select i1 %untouched, i32 %length32, i32 0
  %landing = add i32 %number, %leap
  br label %head
NOTE:
  %back = sub i64 0, %detail
  %memory = getelementptr [4 x i64], ptr %answer.at, i64 %back
  %noted = load i64, ptr %seen
  store i64 %noted, ptr %memory
  br label %head
compare:
  %result = phi i64 [%word, %WORD], [%entry, %ENTRY], [%length, %LENGTH], [%item, %NEXT_ITEM],
                    [%element, %LIST_ITEM], [%attribute, %ATTRIBUTE], [%returned, %RESULT]
  %same = icmp eq i64 %result, %answer
  br i1 %same, label %head, label %failed
failed:
  call {convention} void %PyErr_Clear()
  ret i32 %number
passed:
  ret i32 0
}}"""


@functools.cache
def load_prober() -> tuple[Any, jit.MachineCode]:
    target = jit.host_target()
    code, _ = jit.load(module_text(target), target)
    holding_the_gil = ctypes.PYFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int32)
    return ctypes.cast(code.run, holding_the_gil), code  # type: ignore[type-var]


def compile_probes(probes: Sequence[Probe]) -> Callable[[], int]:
    """A function that gives the number, from 1, of the first probe that fails now, or 0 if none does."""
    functions = [ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value for name in _API]
    table = np.array([*functions, *(field for probe in probes for field in probe)], np.int64)
    return functools.partial(load_prober()[0], table.ctypes.data_as(ctypes.c_void_p), ctypes.c_int32(len(probes)))


# Tensors. Asking PyTorch for one's address, shape and strides takes as long as a hundred probes, so the words that
# hold them are found, once, by searching a tensor for numbers that it is known to contain.

_WORD = 8
_INLINE_DIMS = 5
"""PyTorch keeps the sizes and strides of up to this many dimensions inside the tensor's own structure."""


class _TensorLayout(NamedTuple):
    """Offsets in bytes: in the Python object, in its TensorImpl, and in the StorageImpl."""

    impl: int
    storage: int
    sizes: int
    strides: int
    offset: int
    data: int


def _word(address: int) -> int:
    return ctypes.c_int64.from_address(address).value


def _find(base: int, most_words: int, *words: int) -> int:
    for offset in range(0, most_words * _WORD, _WORD):
        if all(_word(base + offset + k * _WORD) == word for k, word in enumerate(words)):
            return offset
    raise LookupError


@functools.cache
def _tensor_layout() -> _TensorLayout | None:
    """None if this PyTorch lays its tensors out in some other way. Python then does the checking."""
    sizes, strides, offset = (7, 11, 13, 2, 6), (1009, 53, 3, 17, 19), 1237
    sample = torch.empty(9000, device="cpu").as_strided(sizes, strides, offset)
    storage = sample.untyped_storage()
    try:
        return _TensorLayout(
            _find(id(sample), Tensor.__basicsize__ // _WORD, sample._cdata),
            _find(sample._cdata, 8, storage._cdata),
            _find(sample._cdata, 16, len(sizes), *sizes),
            _find(sample._cdata, 20, *strides),
            _find(sample._cdata, 24, offset),
            _find(storage._cdata, 8, storage.data_ptr()),
        )
    except LookupError:
        return None


@functools.cache
def _length_offset(kind: type) -> int | None:
    try:
        sample = kind.fromkeys(range(1237))  # type: ignore[attr-defined]
        return _find(id(sample), dict.__basicsize__ // _WORD, len(sample))
    except LookupError:
        return None


def emptiness_probe(table: Any) -> Probe | None:
    """That a dict is empty, by reading its count and not by a call."""
    kind: type = type(table)
    is_plain = kind in (dict, collections.OrderedDict) and ctypes.sizeof(ctypes.c_void_p) == _WORD
    offset = _length_offset(kind) if is_plain else None
    return None if offset is None else (Ask.WORD, id(table) + offset, 0, 0)


def tensor_probes(tensor: Tensor) -> list[Probe] | None:
    """Probes on where a tensor's elements are. Each reads memory that the ones before it have shown to be alive."""
    layout = _tensor_layout() if ctypes.sizeof(ctypes.c_void_p) == _WORD else None
    if layout is None or tensor.dim() > _INLINE_DIMS:
        return None
    impl, storage = tensor._cdata, tensor.untyped_storage()
    expected = [
        (id(tensor) + layout.impl, impl),
        (impl + layout.storage, storage._cdata),
        (storage._cdata + layout.data, storage.data_ptr()),
        (impl + layout.offset, int(tensor.storage_offset())),
        *((impl + layout.sizes + k * _WORD, size) for k, size in enumerate([tensor.dim(), *tensor.shape])),
        *((impl + layout.strides + k * _WORD, stride) for k, stride in enumerate(tensor.stride())),
    ]
    if any(_word(address) != word for address, word in expected):
        return None
    return [(Ask.WORD, address, 0, word) for address, word in expected]


# Versions. CPython gives a class, and up to 3.11 a dict, a number that it never has again once it has been changed.


def _version_word(sample: Any, size: int, change: Callable[[int], object], use: Callable[[], object]) -> int | None:
    """The offset of the one word that a change, followed by a use, always makes larger."""

    def words() -> list[int]:
        use()
        return [_word(id(sample) + offset) for offset in range(0, size, _WORD)]

    history = []
    for number in range(4):
        change(number)
        history.append(words())
    rising = [k for k, seen in enumerate(zip(*history)) if 0 < seen[0] < seen[1] < seen[2] < seen[3]]
    return rising[0] * _WORD if len(rising) == 1 else None


@functools.cache
def _dict_version_offset() -> int | None:
    if sys.version_info >= (3, 12):  # PEP 699 withdrew the promise of PEP 509
        return None
    sample = {"key": -1}
    return _version_word(sample, dict.__basicsize__, functools.partial(sample.__setitem__, "key"), tuple)


@functools.cache
def _class_version_offset() -> int | None:
    """That of `tp_version_tag`, which is 0 from a change to the class or a base until the next look-up."""
    base = type("Base", (), {"key": -1})
    sample: Any = type("Sample", (base,), {})
    offset = _version_word(sample, type.__basicsize__, functools.partial(setattr, base, "key"), lambda: sample.key)
    base.key = None  # type: ignore[attr-defined]
    return offset if offset is not None and _word(id(sample) + offset) == 0 else None


def unless_untouched(home: Any, probes: list[Probe]) -> list[Probe]:
    """Probes that read only this dict or class, between two more that skip them until it changes, if that can be."""
    if sys.implementation.name != "cpython" or ctypes.sizeof(ctypes.c_void_p) != _WORD:
        return probes
    offset = (
        _dict_version_offset() if type(home) is dict else _class_version_offset() if isinstance(home, type) else None
    )
    if offset is None:
        return probes
    return [(Ask.SKIP, id(home) + offset, len(probes) + 1, 0), *probes, (Ask.NOTE, 0, len(probes) + 1, 0)]
