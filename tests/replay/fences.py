"""Runs programs on memory that lies flush against pages which may not be touched, so that any overrun is a crash.

Each native segment runs twice on copies of its memory: with a forbidden page just before each region, and just after.
The other bytes of the region's own pages must stay as they were, and the two runs must give the same bits, although
their alignment differs and so does whatever nobody has written yet.
"""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import os
import signal
import sys
import traceback
import warnings

import numpy as np
import pytest

from canter.replay import compiler, replayer
from canter.replay.emit.ir import Function
from canter.replay.graph import Place
from canter.replay.memory import ALIGNMENT, Layout, Slot
from canter.replay.program import Program

GAP = 1 << 20
"""Forbidden bytes at each end: more than any stride here."""
FILLERS = (0xFF, 0x5A)
"""As floating-point numbers, NaN and 1e16."""
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and mprotect")


class Region:
    def __init__(self, nbytes):
        self.nbytes, inner = nbytes, -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        whole = np.frombuffer(mmap.mmap(-1, GAP + inner + GAP, flags=mmap.MAP_PRIVATE), np.uint8)
        for fence in (whole[:GAP], whole[-GAP:]):
            assert not _libc().mprotect(ctypes.c_void_p(fence.ctypes.data), ctypes.c_size_t(GAP), 0)
        self.pages, self.start = whole[GAP : GAP + inner], whole.ctypes.data + GAP

    def place(self, side, source=None):
        """Moves to the start (0) or the end (1) of its pages, and returns the address there."""
        self.first, self.filler = side * (len(self.pages) - self.nbytes), FILLERS[side]
        self.pages.fill(self.filler)
        if source:
            ctypes.memmove(self.start + self.first, source, self.nbytes)
        return self.start + self.first

    def contents(self):
        before, inside, after = np.split(self.pages, [self.first, self.first + self.nbytes])
        assert (before == self.filler).all() and (after == self.filler).all(), "a kernel wrote beside its memory"
        return inside.tobytes()


@functools.cache
def _libc():
    return ctypes.CDLL(None)


_stack = {}
"""What kernels would allocate on their stacks, each with the word that they find its address in."""


def _allocate_behind_fences(code, nbytes):
    key = nbytes, len(code.lines)
    if key not in _stack:
        _stack[key] = Region(nbytes), ctypes.c_void_p()
    name = code.name("%stack")
    code.lines.append(f"{name} = load ptr, ptr inttoptr (i64 {ctypes.addressof(_stack[key][1])} to ptr)")
    _allocated.append(_stack[key])
    return name


_allocated = []


@dataclasses.dataclass(frozen=True)
class Apart(Layout):
    """No buffer shares memory with another, and the code finds each through a slot of its own."""

    own_slots: dict


def _apart(layout):
    offsets, end = {}, 0
    for buffer in layout.offsets:
        offsets[buffer], end = end, end + (buffer.nbytes // ALIGNMENT + 1) * ALIGNMENT
    own_slots = {buffer: len(Slot) + len(layout.slots) + number for number, buffer in enumerate(offsets)}
    return Apart(offsets, end, layout.slots, own_slots)


class FencedProgram(Program):
    segments = 0

    def __init__(self, graph):
        _allocated.clear()
        super().__init__(graph)
        layout, self._native, self._run = self._layout, self._run, self._run_twice
        self._stack = list(_allocated)
        self._regions = {slot: Region(buffer.nbytes) for buffer, slot in layout.slots.items()}
        self._offsets = {Slot.ARENA: 0}
        if isinstance(layout, Apart):
            self._regions |= {slot: Region(buffer.nbytes) for buffer, slot in layout.own_slots.items()}
            self._offsets = {slot: layout.offsets[buffer] for buffer, slot in layout.own_slots.items()}
            for buffer, offset in layout.offsets.items():
                if buffer.place is Place.TEMPORARY:  # so that a result which depends on what was there is NaN
                    ctypes.memset(self._arena.data_ptr() + offset, FILLERS[0], buffer.nbytes)
        else:
            self._regions[Slot.ARENA] = Region(layout.nbytes)

    def _run_twice(self, _, resume):
        homes = {slot: self._arena.data_ptr() + offset for slot, offset in self._offsets.items()}
        homes |= {slot: int(self._table[slot]) for slot in self._layout.slots.values()}
        table = np.zeros(len(Slot) + len(self._regions), np.uint64)
        table[: len(Slot)] = self._table[: len(Slot)]
        if self._stack:  # which threads would now share
            table[Slot.THREADS] = 1
        outcomes = []
        for side in (1, 0):
            for slot, region in self._regions.items():
                table[slot] = region.place(side, homes[slot])
            for region, word in self._stack:
                word.value = region.place(side)
            status = self._native(ctypes.c_void_p(table.ctypes.data), resume)
            outcomes.append({slot: region.contents() for slot, region in self._regions.items()})
            for region, _ in self._stack:
                region.contents()
        assert status < 0 or outcomes[0] == outcomes[1], "a result depends on where memory lies, or on what was in it"
        for slot, data in outcomes[1].items():
            if data and data != ctypes.string_at(homes[slot], len(data)):
                ctypes.memmove(homes[slot], data, len(data))
        FencedProgram.segments += 1
        return status


@contextlib.contextmanager
def fenced(apart=True):
    """:param apart: fence each temporary and each array on a kernel's stack. Otherwise the code is the usual one, and
    the arena is fenced as a whole. Weights and large inputs have their own fences either way."""
    plan, emit = compiler.plan_memory, compiler.emit

    def emit_apart(graph, layout, target):
        return emit(graph, Layout({}, 0, layout.slots | layout.own_slots), target)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replayer, "Program", FencedProgram)
        if apart:
            patch.setattr(compiler, "plan_memory", lambda graph: _apart(plan(graph)))
            patch.setattr(compiler, "emit", emit_apart)
            patch.setattr(compiler._Tape, "recall", lambda tape: None)
            patch.setattr(compiler._Tape, "remember", lambda tape, compiled: None)
            patch.setattr(Function, "allocate", _allocate_behind_fences)
        yield


def in_child(function, seconds=120):
    """The exit code of a forked process that calls `function`: 0, 1 if it raised, or minus the signal that ended it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads, which is the point
        child = os.fork()
    if child:
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)
        function()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        sys.stderr.flush()
    finally:
        os._exit(1)
