"""The instructions for one iteration of a loop's body."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from canter.replay.emit.ir import Function, Index, Value, type_name
from canter.replay.emit.maths import COSTS, FUNCTIONS
from canter.replay.graph import Access, Buffer, Failure, Loop, Op, Shape, View, strides_of
from canter.replay.target import Target


class Position(NamedTuple):
    """Where in the loop nest the body is."""

    indices: dict[int, Index]
    """By dimension; only those whose loops have been entered."""
    vector_dim: int = -1
    lanes: int = 1


def is_near(step: int, lanes: int) -> bool:
    """Whether numbers so far apart are quicker to pick out of whole vectors than to load one by one."""
    return step > 1 and 2 * step < lanes and lanes.bit_count() == 1


class Body:
    """What every kind of kernel shares: its pointer arguments, and how each operation is written."""

    def __init__(self, loop: Loop, target: Target) -> None:
        self.code = Function(target.can_round)
        self.ops, self.shape = loop.ops, loop.shape()
        self.starts = _starts(loop)
        """Bytes into its buffer that each argument points, so that loops over other parts share one kernel."""
        self.buffers = list(self.starts)
        self.failures: list[Failure] = []
        """The kernel returns one more than the position here of the check that failed, or 0."""
        self.tasks = 1
        """With more than one, each call of the kernel does the part numbered `task`, and any may run at once."""
        self.task = Value(self.code, "%task", torch.int64)
        self.strides: list[Shape] = []
        for op in loop.ops:
            walk = op.attr if op.code == "iota" else op.attr.walk if isinstance(op.attr, Access) else None
            self.strides.append(() if walk is None else strides_of(walk, self.shape))
        self.cost = sum(COSTS.get(op.code, 1) for op in loop.ops if op.code != "const")

    def end_of(self, start: Index, length: int, size: int) -> Index:
        """Where a part ends, of `size` cut into parts of `length`."""
        if isinstance(start, int):
            return min(start + length, size)
        return self.code.extreme("min", start + length, size) if size % length else start + length

    def cover(self, start: Index, stop: Index, size: int, step: int, body: Callable[[Index, int], object]) -> None:
        """Runs `body(start, length)` over a part of `size`: in whole steps and then, at the very end, what is left."""
        whole = size - size % step
        if whole:
            end = min(stop, whole) if isinstance(stop, int) else self.code.extreme("min", stop, whole)
            self.code.repeat(start, end, step, lambda index: body(index, step))
        if whole < size:
            self.code.when_equal(stop, size, lambda: body(whole, size - whole))

    def offset(self, start: int, strides: Sequence[int], indices: dict[int, Index]) -> tuple[Value | None, int]:
        """An offset in two parts: what is only known while running, and a constant."""
        moving = None
        for dim, index in indices.items():
            if isinstance(index, int):
                start += index * strides[dim]
            elif strides[dim]:
                term = index if strides[dim] == 1 else index * strides[dim]
                moving = term if moving is None else moving + term
        return moving, start

    def pointer(self, buffer: Buffer, dtype: torch.dtype, moving: Value | None, fixed: int) -> str:
        base, fixed = f"%p{self.buffers.index(buffer)}", fixed - self.starts[buffer] // dtype.itemsize
        return self.code.address(base if moving is None else self.code.address(base, dtype, moving), dtype, fixed)

    def _pointers(self, number: int, at: Position, extra: Value | None) -> tuple[list[str], int]:
        """One address for each lane and 1, or one address for them all and how many lanes lie there."""
        access, strides = self.ops[number].attr, self.strides[number]
        moving, fixed = self.offset(access.offset, strides, at.indices)
        base = self.pointer(access.buffer, access.dtype, moving, fixed)
        step = strides[at.vector_dim] if at.lanes > 1 else 0
        if extra is not None and extra.lanes > 1:
            bases = [self.code.address(base, access.dtype, self.code.lane(extra, lane)) for lane in range(at.lanes)]
        else:
            base = base if extra is None else self.code.address(base, access.dtype, extra)
            if step <= 1:
                return [base], at.lanes if step else 1
            bases = [base] * at.lanes
        return [self.code.address(start, access.dtype, lane * step) for lane, start in enumerate(bases)], 1

    def load(self, number: int, at: Position, extra: Value | None = None) -> Value:
        step = self.strides[number][at.vector_dim] if at.lanes > 1 else 0
        if extra is None and is_near(step, at.lanes):
            (first,), _ = self._pointers(number, at._replace(lanes=1), None)
            return self.code.load_every(step, first, self.ops[number].dtype, at.lanes)
        pointers, lanes = self._pointers(number, at, extra)
        return self.code.vector([self.code.load(pointer, self.ops[number].dtype, lanes) for pointer in pointers])

    def store(self, number: int, at: Position, value: Value, extra: Value | None = None) -> None:
        pointers, lanes = self._pointers(number, at, extra)
        for lane, pointer in enumerate(pointers):
            self.code.store(self.code.lane(value, lane) if lanes == 1 else self.code.widen(value, lanes), pointer)

    def evaluate(self, number: int, at: Position, values: dict[int, Value]) -> None:
        """Writes operation `number`. Its operands are in `values`, and its result goes there."""
        op, code = self.ops[number], self.code
        args = [values[arg] for arg in op.args]
        if op.code == "load":
            values[number] = self.load(number, at, *args)
        elif op.code == "store":
            self.store(number, at, *args)
        elif op.code == "check":
            if op.attr not in self.failures:
                self.failures.append(op.attr)
            code.return_unless(args[0], self.failures.index(op.attr) + 1)
        elif op.code == "iota":
            values[number] = self._iota(self.strides[number], at)
        else:
            values[number] = _arithmetic(code, op, args)

    def _iota(self, strides: Shape, at: Position) -> Value:
        moving, fixed = self.offset(0, strides, at.indices)
        start = self.code.const(fixed) if moving is None else moving + fixed
        if at.lanes == 1 or not strides[at.vector_dim]:
            return start
        steps = ", ".join(f"{type_name(torch.int64)} {lane * strides[at.vector_dim]}" for lane in range(at.lanes))
        return start + Value(self.code, f"<{steps}>", torch.int64, at.lanes)


def _starts(loop: Loop) -> dict[Buffer, int]:
    operands: list[View | Access] = [loop.product.left, loop.product.right] if loop.product else []
    operands += [op.attr for op in loop.ops if isinstance(op.attr, Access)]
    starts: dict[Buffer, int] = {}
    for operand in operands:
        start = operand.offset * operand.dtype.itemsize
        starts[operand.buffer] = min(start, starts.get(operand.buffer, start))
    for operand in operands:  # a whole number of elements, for each dtype that the buffer is seen in
        starts[operand.buffer] -= starts[operand.buffer] % operand.dtype.itemsize
    return starts


def _arithmetic(code: Function, op: Op, args: list[Value]) -> Value:
    if op.code == "const":
        return code.const(op.attr, op.dtype)
    if op.code == "cast":
        return code.cast(args[0], op.dtype)
    if op.code == "select":
        return code.select(*args)
    if op.code in ("lt", "le", "eq", "ne"):
        return code.compare(op.code, *args)
    if op.code in ("max", "min"):
        return code.extreme(op.code, *args)
    if op.code in FUNCTIONS:
        return FUNCTIONS[op.code](*args)
    return code.binary(op.code, *args)
