"""Reads off a function's bytecode which names and attributes it can touch."""

from __future__ import annotations

import dis
import enum
import functools
import inspect
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple


class Use(enum.Enum):
    """What becomes of the last attribute of a chain."""

    READ = enum.auto()
    WRITE = enum.auto()
    ANY_ATTRIBUTE = enum.auto()
    """It is given to `getattr` with a name that is computed."""


class Chain(NamedTuple):
    """An expression such as `self.config.scale`, whose root is a global or a variable that is never assigned."""

    is_global: bool
    root: str
    attributes: tuple[str, ...]
    use: Use
    line: int


@dataclass
class Facts:
    chains: list[Chain] = field(default_factory=list)
    loose_reads: dict[str, int] = field(default_factory=dict)
    """Attributes read from objects that the bytecode does not identify, each with a line."""
    loose_writes: dict[str, int] = field(default_factory=dict)
    imports: dict[str, int] = field(default_factory=dict)
    problem: tuple[str, int] | None = None
    """Why the function can never be recorded, and the line."""


class _Instruction(NamedTuple):
    name: str
    value: Any
    line: int
    is_jump_target: bool


def _instructions(code: CodeType) -> Iterator[_Instruction]:
    """The instructions, with those that differ between Python versions brought to one spelling."""
    lines = dict(dis.findlinestarts(code))
    line, jumped_to = code.co_firstlineno, False
    for raw in dis.get_instructions(code):
        line, jumped_to = lines.get(raw.offset) or line, jumped_to or raw.is_jump_target
        if raw.opname in ("EXTENDED_ARG", "NOP", "PUSH_NULL"):
            continue
        name = raw.opname.replace("_BORROW", "").replace("_CHECK", "").replace("LOAD_METHOD", "LOAD_ATTR")
        name = name.replace("_DEREF", "_FAST")
        if name.count("_FAST") == 2:  # two instructions in one
            first, second = name.split("_FAST")[:2]
            yield _Instruction(f"{first}_FAST", raw.argval[0], line, jumped_to)
            yield _Instruction(f"{second[1:]}_FAST", raw.argval[1], line, False)
        else:
            yield _Instruction(name, raw.argval, line, jumped_to)
        jumped_to = False


def nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def _assigned(steps: Iterable[_Instruction]) -> set[str]:
    return {step.value for step in steps if step.name in ("STORE_FAST", "DELETE_FAST")}


@functools.lru_cache(maxsize=2048)
def facts_of(code: CodeType) -> Facts:
    flags = sum(bool(code.co_flags & flag) for flag in (inspect.CO_VARARGS, inspect.CO_VARKEYWORDS))
    given = {*code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + flags], *code.co_freevars}
    steps = [*_instructions(code), *[_Instruction("END", None, 0, True)] * 2]
    reassigned = _assigned(steps)
    for inner in nested_code(code):
        if shared := given.intersection(inner.co_freevars):
            reassigned |= _assigned(_instructions(inner)) & shared
    facts = Facts(chains=[Chain(False, name, (), Use.READ, code.co_firstlineno) for name in given & reassigned])
    position, by_name = 0, False
    while position < len(steps) - 2:
        name, value, line, _ = steps[position]
        position += 1
        is_global = name in ("LOAD_GLOBAL", "LOAD_NAME")
        is_root = is_global or (name == "LOAD_FAST" and value in given - reassigned)
        if by_name and not is_root:
            facts.problem = facts.problem or ("looks up an attribute by name on an object that cannot be traced", line)
        if is_root:
            attributes, use = [], Use.READ
            while steps[position].name == "LOAD_ATTR" and not steps[position].is_jump_target:
                attributes.append(steps[position].value)
                position += 1
            following, after = steps[position : position + 2]
            if following.name in ("STORE_ATTR", "DELETE_ATTR") and not following.is_jump_target:
                attributes, use, position = [*attributes, following.value], Use.WRITE, position + 1
            elif by_name:
                ends_arguments = "CALL" in after.name or (
                    after.name == "LOAD_CONST" and "CALL" in steps[position + 2].name
                )
                if following.name == "LOAD_CONST" and isinstance(following.value, str) and ends_arguments:
                    attributes.append(following.value)
                else:
                    use = Use.ANY_ATTRIBUTE
            if name != "LOAD_FAST" or not _captures(steps, position, value, code) or attributes:
                facts.chains.append(Chain(is_global, value, tuple(attributes), use, line))
        elif name in ("LOAD_ATTR", "LOAD_SUPER_ATTR", "IMPORT_FROM"):
            facts.loose_reads.setdefault(value, line)
        elif name in ("STORE_ATTR", "DELETE_ATTR"):
            facts.loose_writes.setdefault(value, line)
        elif name == "IMPORT_NAME":
            facts.imports.setdefault(value, line)
        elif name in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            facts.chains.append(Chain(True, value, (), Use.WRITE, line))
        elif name == "MATCH_CLASS":
            facts.problem = facts.problem or ("matches a class pattern, which reads attributes out of sight", line)
        by_name = is_global and value in ("getattr", "hasattr")
    return facts


def _captures(steps: list[_Instruction], position: int, variable: str, code: CodeType) -> bool:
    """Whether a load only hands a variable to an inner function (LOAD_CLOSURE before 3.13), which is inspected too."""
    if variable not in (*code.co_cellvars, *code.co_freevars):
        return False
    while steps[position].name == "LOAD_FAST":
        position += 1
    return steps[position].name == "BUILD_TUPLE" and isinstance(steps[position + 1].value, CodeType)
