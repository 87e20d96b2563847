"""Kernels for elementwise work and reductions."""

from __future__ import annotations

import math

import torch

from canter.replay.emit.body import Body, Position, is_near
from canter.replay.emit.ir import Index, Number, Value
from canter.replay.emit.transpose import BLOCK, transposed
from canter.replay.emit.workload import MOST_TASKS
from canter.replay.graph import REDUCTIONS, Loop
from canter.replay.target import Target

LONG_ROW = 256


class LoopKernel(Body):
    """A loop nest with one dimension in vectors. Reduced dimensions are innermost, so sums stay in registers.

    The exception is a sum of long rows. That goes through memory row by row, as its operands lie.
    """

    def __init__(self, loop: Loop, target: Target, threads: int = 1) -> None:
        super().__init__(loop, target)
        self.reductions = [number for number, op in enumerate(self.ops) if op.code in REDUCTIONS]
        dims = range(len(self.shape))
        self.reduced = [dim for dim in dims if self.reductions and not self.strides[self.reductions[0]][dim]]
        self.kept_count = len(self.shape) - len(self.reduced)
        self.vector_dim = min(reversed(dims), key=lambda dim: self._cost_along(dim, target.lanes()), default=-1)
        self.order = sorted(dims, key=lambda dim: (dim in self.reduced, dim == self.vector_dim))
        self.sums_rows = self._is_sum_of_long_rows()
        if self.sums_rows:
            self.order = [*(dim for dim in self.order if dim != self.vector_dim), self.vector_dim]
        self.lanes = self._choose_lanes(target) if self.shape else 1
        self.levels = self._levels()
        if not self._transposed_copy(target):
            self.share = self._share_of_a_task(threads)
            self._nest(0, Position({}, self.vector_dim), {}, [])

    def _is_sum_of_long_rows(self) -> bool:
        last = len(self.shape) - 1
        if not self.reduced or self.kept_count < 2 or self.vector_dim != last or last in self.reduced:
            return False
        return self.shape[last] >= LONG_ROW and all(not strides or strides[last] <= 1 for strides in self.strides)

    def _share_of_a_task(self, threads: int) -> int:
        """Cuts up the outermost loop if it is not reduced, so that each result is still one thread's work."""
        if threads == 1 or not self.kept_count or any(op.code == "store" and len(op.args) > 1 for op in self.ops):
            return 0
        size = self.shape[self.order[0]]
        unit = math.lcm(self.lanes, 16) if self.order[0] == self.vector_dim else 1
        share = math.ceil(size / unit / min(2 * threads, MOST_TASKS)) * unit
        self.tasks = math.ceil(size / share)
        return share

    def _cost_along(self, dim: int, lanes: int) -> float:
        size = self.shape[dim]
        lanes = min(lanes, size)
        scattered = sum(
            strides[dim] / lanes if op.code == "load" and not op.args and is_near(strides[dim], lanes) else 1
            for op, strides in zip(self.ops, self.strides)
            if strides and strides[dim] > 1
        )
        scattered += sum(op.code == "load" and bool(op.args) and not s[dim] for op, s in zip(self.ops, self.strides))
        across_lanes = 6 * len(self.reductions) * (dim in self.reduced) / math.prod(self.shape[d] for d in self.reduced)
        return (self.cost + 2 * lanes * scattered) * math.ceil(size / lanes) / size + across_lanes

    def _choose_lanes(self, target: Target) -> int:
        """A short body takes several registers at once: its loop would otherwise wait on one sum, or on itself."""
        size, lanes = self.shape[self.vector_dim], target.lanes()
        contiguous = all(not strides or strides[self.vector_dim] <= 1 for strides in self.strides)
        if contiguous and self.cost <= 10 and not any(op.code == "load" and op.args for op in self.ops):
            lanes *= next(factor for factor in (4, 2, 1) if factor == 1 or size >= factor * lanes)
        return min(lanes, size)

    def _levels(self) -> list[list[int]]:
        """The operations to write at each depth: each as far out as its operands allow."""
        depths: list[int] = []
        for op, strides in zip(self.ops, self.strides):
            own = [depth + 1 for depth, dim in enumerate(self.order) if strides and strides[dim]]
            innermost = op.code == "store" or op.code in REDUCTIONS
            depths.append(len(self.order) if innermost else max([0, *own, *(depths[arg] for arg in op.args)]))
        return [[number for number, at in enumerate(depths) if at == depth] for depth in range(len(self.order) + 1)]

    def _nest(self, depth: int, at: Position, outer: dict[int, Value], totals: list[Value]) -> list[Value]:
        values = dict(outer)
        for number in self.levels[depth]:
            if number not in self.reductions:
                self.evaluate(number, at, values)
        if self.sums_rows and depth == self.kept_count - 1:
            self._clear_sums(at)
        if self.sums_rows and depth == len(self.order):
            for number in self.reductions:
                self.store(number, at, self._accumulate(number, self.load(number, at), at, values))
            return []
        if depth == len(self.order):
            return [self._accumulate(number, total, at, values) for number, total in zip(self.reductions, totals)]
        starts_reducing = bool(self.reductions) and depth == self.kept_count and not self.sums_rows
        if starts_reducing:
            lanes = self.lanes if self.vector_dim in self.reduced else at.lanes
            totals = [
                self.code.widen(self.code.const(self._identity(n), self.ops[n].dtype), lanes) for n in self.reductions
            ]
        dim = self.order[depth]
        size = self.shape[dim]
        step = self.lanes if dim == self.vector_dim else 1

        def inside(index: Index, length: int, state: list[Value]) -> list[Value]:
            lanes = length if dim == self.vector_dim else at.lanes
            return self._nest(depth + 1, Position(at.indices | {dim: index}, at.vector_dim, lanes), values, state)

        if depth == 0 and self.tasks > 1:
            first = self.task * self.share
            self.cover(first, self.end_of(first, self.share, size), size, step, lambda i, n: inside(i, n, []))
            return []
        whole = size - size % step
        totals = self.code.loop(0, whole, step, lambda index, state: inside(index, step, state), totals)
        if whole < size:
            totals = inside(whole, size - whole, totals)
        if not starts_reducing:
            return totals
        for number, total in zip(self.reductions, totals):
            self.store(number, at, self._across_lanes(number, total) if self.vector_dim in self.reduced else total)
        return []

    def _clear_sums(self, at: Position) -> None:
        def clear(index: Index, lanes: int) -> None:
            here = Position(at.indices | {self.vector_dim: index}, self.vector_dim, lanes)
            for number in self.reductions:
                self.store(number, here, self.code.const(self._identity(number), self.ops[number].dtype))

        size = self.shape[self.vector_dim]
        self.cover(0, size, size, self.lanes, clear)

    def _identity(self, number: int) -> Number:
        op = self.ops[number]
        if op.code == "reduce_sum":
            return 0
        if op.dtype == torch.bool:
            return op.code == "reduce_min"
        if op.dtype.is_floating_point:
            return math.inf if op.code == "reduce_min" else -math.inf
        return torch.iinfo(op.dtype).max if op.code == "reduce_min" else torch.iinfo(op.dtype).min

    def _combine(self, number: int, a: Value, b: Value) -> Value:
        kind = self.ops[number].code.removeprefix("reduce_")
        return a + b if kind == "sum" else self.code.extreme(kind, a, b)

    def _accumulate(self, number: int, total: Value, at: Position, values: dict[int, Value]) -> Value:
        op = self.ops[number]
        term = self.ops[op.args[0]]
        if op.code == "reduce_sum" and term.code == "mul" and op.dtype.is_floating_point and at.lanes == total.lanes:
            return self.code.fma(values[term.args[0]], values[term.args[1]], total)
        value = self.code.resize(self.code.widen(values[op.args[0]], at.lanes), total.lanes, self._identity(number))
        return self._combine(number, total, value)

    def _across_lanes(self, number: int, total: Value) -> Value:
        total = self.code.resize(total, 1 << (total.lanes - 1).bit_length(), self._identity(number))
        while total.lanes > 1:
            half = total.lanes // 2
            low, high = (self.code.shuffle(total, total, range(start, start + half)) for start in (0, half))
            total = self._combine(number, low, high)
        return total

    def _transposed_copy(self, target: Target) -> bool:
        """Writes a plain transposition, as packs a layer's weights, in 4x4 blocks; False if the loop is not one."""
        lanes, code = target.lanes(), self.code
        if [op.code for op in self.ops] != ["load", "store"] or self.ops[0].args or len(self.ops[1].args) > 1:
            return False
        if len(self.shape) != 2 or self.shape[0] % 4 or self.shape[1] % lanes or self.ops[0].dtype != torch.float32:
            return False
        if self.strides[0][0] != 1 or self.strides[1][1] != 1:
            return False

        def pointer(number: int, row: Index, column: Index, ahead: int) -> str:
            access = self.ops[number].attr
            moving, fixed = self.offset(access.offset + ahead, self.strides[number], {0: row, 1: column})
            return self.pointer(access.buffer, access.dtype, moving, fixed)

        def block(row: Index, column: Index) -> None:
            def load(lane: int) -> Value:
                return code.load(pointer(0, row, column, lane * self.strides[0][1]), torch.float32, BLOCK)

            for below, vector in enumerate(transposed(load, lanes)):
                code.store(vector, pointer(1, row, column, below * self.strides[1][0]))

        def strip(column: Index) -> None:
            code.repeat(0, self.shape[0], BLOCK, lambda row: block(row, column))

        code.repeat(0, self.shape[1], lanes, strip)
        return True
