"""The Python around a program: which arguments it is for, and how they and its results get in and out.

A loop over a handful of small arrays takes longer than the program that they are for. So, as `dataclasses` does for
`__init__`, this makes functions with one line for each array, and no loop.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from operator import attrgetter
from types import CodeType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.replay.tree import map_leaves

CPU = torch.device("cpu")
Matcher = Callable[[tuple[Any, ...]], "tuple[np.ndarray, ...] | None"]


@functools.lru_cache(maxsize=256)
def _compiled(source: str) -> CodeType:
    return compile(source, __file__ + " (generated)", "exec")


class _Function:
    """Its text holds only names that are made here. Every value reaches it as a global."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._globals: dict[str, Any] = {"__name__": __name__}

    def name(self, value: Any) -> str:
        self._globals[name := f"known{len(self._globals)}"] = value
        return name

    def finish(self, name: str, parameters: Sequence[str]) -> Callable[..., Any]:
        exec(_compiled("\n    ".join([f"def {name}({_listed(parameters)}):", *self.lines])), self._globals)
        return self._globals.pop(name)  # or it would be in a cycle, and keep its program until the next collection


def _listed(names: Sequence[str]) -> str:
    return "".join(f"{name}, " for name in names)


def make_caller(inputs: Sequence[Any], scratch: Sequence[Any], run: Callable[[], None], result: Any) -> Any:
    """A function that assigns its arguments to `inputs`, empties `scratch`, runs, and returns a copy of `result`."""
    code, parameters = _Function(), [f"array{number}" for number in range(len(inputs))]
    code.lines += [f"{code.name(target)}[...] = {array}" for target, array in zip(inputs, parameters)]
    code.lines += [f"{code.name(values)}.__dict__.clear()" for values in scratch]
    code.lines += [f"{code.name(run)}()", f"return {_copied(code, result)}"]
    return code.finish("call", parameters)


def _copied(code: _Function, part: Any) -> str:
    if type(part) is np.ndarray:
        return f"{code.name(part)}.copy()"
    if type(part) is tuple:
        return f"({_listed([_copied(code, item) for item in part])})"
    return f"{code.name(_copy)}({code.name(part)})" if isinstance(part, tuple | list | dict) else code.name(part)


def _copy(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, tree)


_form = attrgetter("shape", "dtype")


@functools.lru_cache(maxsize=256)
def _roles(types: tuple[type, ...]) -> tuple[list[bool], list[bool]] | None:
    """Which values of these types are arrays, and which constants; None if any is a container or a tensor."""
    if any(issubclass(cls, tuple | list | dict | Tensor) for cls in types):
        return None
    is_array = [issubclass(cls, np.ndarray) for cls in types]
    return is_array, [not flag for flag in is_array]


def signature(values: Collection[Any], device: torch.device = CPU) -> tuple[Any, list[Any]]:
    """A key that holds everything about `values` but the contents of their arrays, and those arrays.

    A tensor counts as an array, and stays a tensor if it is on `device` and that is not the CPU.
    """
    types = tuple(map(type, values))
    if roles := _roles(types):  # the usual case, with no Python loop
        arrays = [*compress(values, roles[0])]
        return (types, *map(_form, arrays), *compress(values, roles[1])), arrays
    key: list[Any] = [types]
    arrays = []
    for value in values:
        if isinstance(value, Tensor) and not value.is_cpu and value.device.type == device.type:
            key.append((value.device, *_form(value)))
            arrays.append(value.detach())
            continue
        if isinstance(value, dict):
            key.append(tuple(value))
            value = list(value.values())
        elif not isinstance(value, tuple | list):
            value = [value.numpy(force=True) if isinstance(value, Tensor) else value]
        part, inner = signature(value, device)
        key.append(part)
        arrays += inner
    return tuple(key), arrays


def make_matcher(args: tuple[Any, ...]) -> Matcher:
    """A function that gives the arrays in other arguments, if those have the `signature` of `args`, or else None."""
    code, arrays = _Function(), []

    def expect(name: str, value: Any) -> None:
        differs, source = f"type({name}) is not {code.name(type(value))}", name
        parts: tuple[Any, ...] = ()
        if isinstance(value, np.ndarray):
            differs += f" or {name}.shape != {code.name(value.shape)} or {name}.dtype != {code.name(value.dtype)}"
            arrays.append(name)
        elif isinstance(value, dict):
            differs += f" or tuple({name}) != {code.name(tuple(value))}"
            parts, source = tuple(value.values()), f"{name}.values()"
        elif isinstance(value, tuple | list):
            differs, parts = f"{differs} or len({name}) != {len(value)}", tuple(value)
        elif isinstance(value, Tensor):  # which has to be converted
            differs = "True"
        else:
            constant = code.name(value)
            differs = f"{name} is not {constant} and ({differs} or not {name} == {constant})"
        code.lines.append(f"if {differs}: return None")
        if inner := [f"{name}_{number}" for number in range(len(parts))]:
            code.lines.append(f"{_listed(inner)} = {source}")
        for part_name, part in zip(inner, parts):
            expect(part_name, part)

    expect("args", args)
    code.lines.append(f"return ({_listed(arrays)})")
    return code.finish("match", ["args"])
