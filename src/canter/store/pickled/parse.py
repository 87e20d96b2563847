"""A pickle as an inert tree. Nothing in it is imported, called or even hashed.

Python's own unpickler cannot be restricted this far: it allocates whatever length a file claims, and a deeply nested
tuple that is used as a key crashes it.
"""

import os
import pickle
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO, Any

from canter.store.errors import ArchiveError
from canter.store.limits import FREE_OBJECTS, Allowance

_LONGEST_NAME = 1000
_CHUNK = 1 << 22
_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg", "gym": "gymnasium", "sb3_contrib": "stable_baselines3"}
_SETTERS = ("_function_setstate", "_class_setstate")


@dataclass(frozen=True, slots=True)
class Name:
    """A class or function, as the file calls it."""

    module: str
    name: str

    @property
    def short(self) -> str:
        """``library.name``, which stays the same when a library moves it or takes another's place."""
        root = self.module.partition(".")[0]
        return f"{_MODULES.get(root, root)}.{self.name}"

    def __str__(self) -> str:
        return f"{self.module}:{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Call:
    """``function(*args)``, then filled with `items` and given `state`. Lists, dicts and sets are calls too.

    :ivar items: keys and values by turns, if `keyed`.
    :ivar is_new: it is `function.__new__` that is called.
    :ivar setter: the function that takes the state, where that is not `__setstate__`.
    :ivar by_key: what `fields` gave, since any number of objects can share one large state.
    """

    function: Any
    args: tuple[Any, ...] = ()
    is_new: bool = False
    items: list[Any] = field(default_factory=list)
    keyed: bool = False
    state: Any = None
    setter: Name | None = None
    by_key: dict[str, Any] | None = None


LIST, DICT, SET, FROZENSET = (Name("builtins", name) for name in ("list", "dict", "set", "frozenset"))
STORAGE = Name("torch", "<storage>")
"""Stands for the function that would look up one of torch.save's persistent ids."""


def called(node: Any) -> str | None:
    """The short name of what a node calls."""
    return node.function.short if isinstance(node, Call) and isinstance(node.function, Name) else None


def fields(node: Any) -> dict[str, Any]:
    """The nodes in a dict, or else in an object's state, by those of their keys that are strings."""
    if isinstance(node, Call) and not node.keyed:
        node = node.state
    if type(node) is tuple and node:  # the attributes, then the slots
        node = node[0]
    if not (isinstance(node, Call) and node.keyed):
        return {}
    if node.by_key is None:
        node.by_key = {key: value for key, value in zip(node.items[::2], node.items[1::2]) if type(key) is str}
    return node.by_key


def read_exactly(stream: IO[bytes], count: int) -> bytearray:
    """Memory that arrays can use as it is. The caller has checked that the file is this long."""
    data = bytearray(count)
    view = memoryview(data)
    for start in range(0, count, _CHUNK):
        part = view[start : start + _CHUNK]
        part[:] = stream.read(len(part))
    return data


def _text(data: bytearray) -> str:
    return data.decode("utf-8", "surrogatepass")


def _integer(data: bytearray) -> int:
    return int.from_bytes(data, "little", signed=True)


def _formats(**by_opcode: str) -> dict[bytes, struct.Struct]:
    return {getattr(pickle, name): struct.Struct(layout) for name, layout in by_opcode.items()}


_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False, pickle.EMPTY_TUPLE: ()}
_EMPTY = {pickle.EMPTY_LIST: LIST, pickle.EMPTY_DICT: DICT, pickle.EMPTY_SET: SET}
_TUPLES = {pickle.TUPLE1: 1, pickle.TUPLE2: 2, pickle.TUPLE3: 3}
_NUMBERS = _formats(BININT="<i", BININT1="<B", BININT2="<H", BINFLOAT=">d")
_GETS, _PUTS = _formats(BINGET="<B", LONG_BINGET="<I"), _formats(BINPUT="<B", LONG_BINPUT="<I")
_SKIPPED = _formats(PROTO="<B", FRAME="<Q")
_TEXTS, _INTEGERS = _formats(SHORT_BINUNICODE="<B", BINUNICODE="<I", BINUNICODE8="<Q"), _formats(LONG1="<B")
_SIZED = _TEXTS | _INTEGERS | _formats(SHORT_BINBYTES="<B", BINBYTES="<I", BINBYTES8="<Q", BYTEARRAY8="<Q")
_MEANINGS: dict[bytes, Callable[[bytearray], Any]] = dict.fromkeys(_TEXTS, _text) | dict.fromkeys(_INTEGERS, _integer)


def parse(stream: IO[bytes], allowance: Allowance) -> Any:
    """Read one pickle of protocol 2 to 5, and leave the stream after it. Bytes come as a `bytearray`."""
    start, end = stream.tell(), stream.seek(0, os.SEEK_END)
    stream.seek(start)
    read = stream.read
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[int, Any] = {}

    def number(layout: struct.Struct) -> Any:
        return layout.unpack(read(layout.size))[0]

    while (code := read(1)) != pickle.STOP:
        if code in _GETS:
            stack.append(memo[number(_GETS[code])])
        elif code == pickle.MEMOIZE:
            allowance.count_object()
            memo[len(memo)] = stack[-1]
        elif code in _NUMBERS:
            stack.append(number(_NUMBERS[code]))
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _SIZED:
            if (count := number(_SIZED[code])) > end - stream.tell():
                raise ArchiveError(f"it is truncated: a value of {count:,} bytes runs past its end")
            data = read_exactly(stream, count)
            stack.append(_MEANINGS[code](data) if code in _MEANINGS else data)
        elif code in _PUTS:
            memo[number(_PUTS[code])] = stack[-1]
        elif code in _SKIPPED:
            number(_SKIPPED[code])
        elif code == pickle.MARK:
            if len(marked) > FREE_OBJECTS:
                raise ArchiveError(f"it nests deeper than {FREE_OBJECTS:,} levels")
            marked.append(stack)
            stack = []
        elif code in (pickle.APPENDS, pickle.ADDITEMS, pickle.SETITEMS):
            items, stack = stack, marked.pop()
            _fill(stack[-1], items, code == pickle.SETITEMS)
        elif code in (pickle.APPEND, pickle.SETITEM):
            items = _take(stack, 1 if code == pickle.APPEND else 2)
            _fill(stack[-1], items, code == pickle.SETITEM)
        elif code == pickle.BUILD:
            state = stack.pop()
            stack[-1].state = state
        elif code == pickle.POP:
            stack.pop()
        elif code == pickle.POP_MARK:
            stack = marked.pop()
        elif code in (pickle.TUPLE, pickle.FROZENSET):
            allowance.count_object()
            items, stack = stack, marked.pop()
            stack.append(tuple(items) if code == pickle.TUPLE else Call(FROZENSET, (tuple(items),)))
        else:
            allowance.count_object()
            stack.append(_make(code, stack, stream))
    return stack.pop()


def _take(stack: list[Any], count: int) -> list[Any]:
    return [stack.pop() for _ in range(count)][::-1]


def _fill(target: Call, items: list[Any], keyed: bool) -> None:
    target.items += items
    target.keyed = keyed


def _make(code: bytes, stack: list[Any], stream: IO[bytes]) -> Any:
    if code in _TUPLES:
        return tuple(_take(stack, _TUPLES[code]))
    if code in _EMPTY:
        return Call(_EMPTY[code], keyed=code == pickle.EMPTY_DICT)
    if code == pickle.GLOBAL:
        return checked_name(*(stream.readline(_LONGEST_NAME).decode().rstrip("\n") for _ in range(2)))
    if code == pickle.STACK_GLOBAL:
        return checked_name(*_take(stack, 2))
    if code == pickle.BINPERSID:
        return _call(STORAGE, stack.pop(), False)
    if code in (pickle.REDUCE, pickle.NEWOBJ):
        function, args = _take(stack, 2)
        return _call(function, args, code == pickle.NEWOBJ)
    raise ArchiveError(
        f"it has the pickle instruction {code!r}, which canter does not read" if code else "it is truncated"
    )


def checked_name(module: Any, name: Any) -> Name:
    if not (type(module) is type(name) is str and len(module) + len(name) < _LONGEST_NAME - 1):
        raise TypeError("a name is not a short string")
    return Name(module, name)


def _call(function: Any, args: Any, is_new: bool) -> Any:
    """A call, or its result where that is only another way to write a name, an object or its state."""
    if type(args) is not tuple:
        raise TypeError("the arguments of a call are not a tuple")
    short = function.short if isinstance(function, Name) else ""
    if short == "pkgutil.resolve_name":
        return checked_name(*str.split(args[0][:_LONGEST_NAME], ":"))
    if short == "copyreg._reconstructor" and args[2] is None:
        return Call(args[0], is_new=True)
    if short.startswith("cloudpickle.") and function.name in _SETTERS:
        args[0].state, args[0].setter = args[1], function
        return args[0]
    return Call(function, args, is_new)
