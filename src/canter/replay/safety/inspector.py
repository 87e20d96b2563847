"""Inspects each Python frame, and each call of a built-in, as a recording runs it."""

from __future__ import annotations

import re
import sys
from types import CodeType, FrameType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.replay.safety.bytecode import Chain, Use, facts_of, nested_code
from canter.replay.safety.guards import IMMUTABLE, MISSING
from canter.replay.safety.origins import PURE_BUILTINS, Origin, Site, library_of, origin_of
from canter.replay.safety.reach import COMPUTED, CONTAINERS, Reach, Unsafe

_TAKES_VALUE = frozenset({"item", "tolist", "numpy", "data_ptr", "untyped_storage", "apply_", "map_", "map2_"})
_MUTATORS = frozenset(
    """add append appendleft clear difference_update discard extend extendleft fill insert intersection_update
    move_to_end partition pop popitem popleft put remove resize reverse rotate setdefault sort update
    """.split()  # noqa: SIM905
)


class Inspector:
    """Raises `Unsafe` from `observe`, before the offending code has run."""

    def __init__(self) -> None:
        self.reach = Reach()
        self.line = 0
        """The line of the frame being entered that the last finding is about."""
        self.write_sites: dict[str | None, Site] = {}
        self.last_user_site: Site | None = None
        self._nested: set[CodeType] = set()
        self._entered: set[CodeType] = set()
        self._followed: set[tuple[int, tuple[str, ...], Use]] = set()
        self._importing: FrameType | None = None

    def read_everything(self, thing: Any) -> None:
        if id(thing) in self.reach.known:
            self.reach.read_everything(thing)

    def observe(self, frame: FrameType, event: str, arg: Any) -> None:
        """Takes the events of `sys.setprofile`."""
        if self._importing is not None:  # libraries import lazily, and what an import does is done once in any case
            if event == "return" and frame is self._importing:
                self._importing = None
        elif event == "call":
            if frame.f_code.co_name == "_find_and_load":
                self._importing = frame
            elif self._inspects(frame):
                self._enter(frame)
        elif event == "c_call":
            self.line = frame.f_lineno
            self._check_builtin(frame, arg)

    def _inspects(self, frame: FrameType) -> bool:
        code = frame.f_code
        if (origin := origin_of(code)) is not Origin.STANDARD:
            return origin is not Origin.TRUSTED and "_tuple_new" not in frame.f_globals  # as `namedtuple` writes it
        return code in self.reach.functions or (frame.f_back is not None and self._inspects(frame.f_back))

    def _check_builtin(self, frame: FrameType, function: Any) -> None:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, Tensor):
            if name in _TAKES_VALUE:
                raise Unsafe(f"takes a tensor's value with .{name}()")
        elif isinstance(owner, torch.Generator):
            raise Unsafe("reads or sets the state of a random generator")
        elif not self._inspects(frame):
            return
        elif isinstance(owner, (*CONTAINERS, np.ndarray)):
            if name in _MUTATORS and id(owner) in self.reach.known:
                raise Unsafe(f"changes Python state with {type(owner).__name__}.{name}()")
        elif isinstance(owner, str):
            if name.startswith("format") and re.search(r"\{\w*\.[^}]*\}", owner):
                raise Unsafe("reads an attribute through str.format()")
        elif owner is None or isinstance(owner, ModuleType):
            library = library_of(function)
            if library is None or (library == "builtins" and name not in PURE_BUILTINS):
                where = "" if origin_of(frame.f_code) is Origin.USER else f" by way of `{frame.f_code.co_name}`"
                raise Unsafe(f"calls {name}(){where}, which a replay would skip")

    def _enter(self, frame: FrameType) -> None:
        code, reach, facts = frame.f_code, self.reach, facts_of(frame.f_code)
        self.line = code.co_firstlineno
        if origin_of(code) is Origin.USER:
            site, last = Site(code.co_filename, self.line), self.last_user_site
            if last is None or last.is_installed or not site.is_installed:  # the user's own file is the better guess
                self.last_user_site = site
        if code not in reach.functions and code not in self._nested:
            raise Unsafe(f"runs {code.co_name}(), which it reaches in a way that cannot be traced")
        for function in list(reach.functions.get(code, ())):
            if origin_of(code) is Origin.USER:  # reloading a module in a notebook replaces these in place
                reach.guards.attribute(function, "__code__")
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    reach.escape(
                        reach.guards.attribute(function, name)
                        if origin_of(code) is Origin.USER
                        else getattr(function, name)
                    )
            for cell in function.__closure__ or ():
                reach.add(reach.guards.attribute(cell, "cell_contents"))
        if code not in self._entered:
            self._first_visit(frame)
        variables = frame.f_locals
        for chain in facts.chains:
            self.line = chain.line
            if chain.use is Use.WRITE:
                self.write_sites[(chain.root, *chain.attributes)[-1]] = Site(code.co_filename, chain.line)
            if not chain.is_global:
                self._follow(variables.get(chain.root), chain)
            elif chain.root in frame.f_globals or chain.use is Use.WRITE:
                value = reach.guards.entry(frame.f_globals, chain.root)
                reach.add(value)
                self._follow(value, chain)

    def _first_visit(self, frame: FrameType) -> None:
        code, facts = frame.f_code, facts_of(frame.f_code)
        self._entered.add(code)
        self._nested.update(nested_code(code))
        if facts.problem:
            problem, self.line = facts.problem
            raise Unsafe(problem)
        for name, self.line in facts.loose_reads.items():
            self.reach.loosen(name)
        for name, self.line in facts.loose_writes.items():
            self.reach.loosen(name, write=True)
            self.write_sites[name] = Site(code.co_filename, self.line)
        for name, self.line in facts.imports.items():
            if name not in sys.modules or name.startswith("numpy.random"):
                raise Unsafe(f"imports {name or 'a module'} as it runs")
            self.reach.escape(sys.modules[name])
            self.reach.escape(sys.modules[name.partition(".")[0]])

    def _follow(self, thing: Any, chain: Chain) -> None:
        reach, names = self.reach, list(chain.attributes)
        if isinstance(thing, Tensor):
            for name in names:
                reach.tensor_attribute(name)
        if isinstance(thing, IMMUTABLE) or (isinstance(thing, Tensor) and id(thing) not in reach.known):
            return
        if id(thing) not in reach.known:
            # Made during the recording, so it holds only what has escaped; but its class may hold more.
            if names and not library_of(type(thing)):
                reach.escape(reach.class_attribute(type(thing), names[0]))
            if chain.use is Use.ANY_ATTRIBUTE and names:
                raise Unsafe("looks up an attribute by name on an object that cannot be traced")
            self._loosen(names[1:], chain.use)
            return
        if (id(thing), chain.attributes, chain.use) in self._followed:
            return
        self._followed.add((id(thing), chain.attributes, chain.use))
        while names and thing is not COMPUTED and thing is not MISSING:
            reach.add(thing)
            thing = reach.attribute(thing, names.pop(0))
        self._loosen(names, chain.use)
        if chain.use is not Use.WRITE:
            reach.escape(thing)
        if chain.use is Use.ANY_ATTRIBUTE:
            if thing is COMPUTED:
                raise Unsafe("looks up an attribute by name on an object that cannot be traced")
            reach.read_everything(thing)

    def _loosen(self, names: list[str], use: Use) -> None:
        for position, name in enumerate(names, 1):
            self.reach.loosen(name, write=use is Use.WRITE and position == len(names))
