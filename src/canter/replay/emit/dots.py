"""The kernel for a product with few rows or few columns, whose operands both lie along the depth.

That is a layer which acts for a few environments, or has a few outputs. Transposing its weights would take longer than
multiplying them. Each sum is made in the same order wherever it lies in a tile, and whichever task has it.
"""

from __future__ import annotations

import math

from canter.replay.emit.body import Body
from canter.replay.emit.ir import Index, Value
from canter.replay.emit.transpose import totals_of
from canter.replay.emit.workload import MOST_TASKS
from canter.replay.graph import Loop, View
from canter.replay.target import Target

_LEAST_SUMS = 8
"""In flight, to keep two multiply-add units busy."""


class DotKernel(Body):
    """Keeps a vector for each element of a tile while it runs along the depth, and then adds up the lanes of all."""

    def __init__(self, loop: Loop, target: Target, threads: int) -> None:
        super().__init__(loop, target)
        assert loop.product is not None and [op.code for op in self.ops] == ["product", "store"]
        self.left, self.right = loop.product.left, loop.product.right.permute(1, 0)
        self.dtype, self.depth = self.left.dtype, self.left.shape[1]
        self.lanes = target.lanes(self.dtype)
        few, many = sorted(self.shape)
        across = math.ceil(few / math.ceil(few / (target.registers * 3 // 16)))
        along = max(_LEAST_SUMS // across, 4)

        def strip(first: Index, length: int) -> None:
            def tile(second: Index, breadth: int) -> None:
                sides = [(first, length), (second, breadth)]
                self._tile(*(sides if self.shape[0] == many else sides[::-1]))

            self.cover(0, few, few, across, tile)

        share = math.ceil(many / 16 / min(2 * threads, MOST_TASKS)) * 16
        if threads > 1 and share < many:
            self.tasks, first = math.ceil(many / share), self.task * share
            self.cover(first, self.end_of(first, share, many), many, along, strip)
        else:
            self.cover(0, many, many, along, strip)

    def _vectors(self, view: View, side: tuple[Index, int], k: Index) -> list[Value]:
        first, count = side
        moving, fixed = self.offset(view.offset, view.strides, {0: first, 1: k})
        pointers = [self.pointer(view.buffer, view.dtype, moving, fixed + n * view.strides[0]) for n in range(count)]
        return [self.code.load(pointer, self.dtype, self.lanes) for pointer in pointers]

    def _tile(self, rows: tuple[Index, int], columns: tuple[Index, int]) -> None:
        code, lanes = self.code, self.lanes
        zeros = code.widen(code.const(0, self.dtype), lanes)

        def step(k: Index, sums: list[Value], done: int = 0) -> list[Value]:
            """The first `done` lanes have been counted already."""
            lefts, rights = self._vectors(self.left, rows, k), self._vectors(self.right, columns, k)
            if done:
                picks = [lane + lanes * (lane < done) for lane in range(lanes)]
                lefts, rights = ([code.shuffle(each, zeros, picks) for each in side] for side in (lefts, rights))
            pairs = [(left, right) for left in lefts for right in rights]
            return [code.fma(*pair, total) for pair, total in zip(pairs, sums)]

        rest = self.depth % lanes
        sums = code.loop(0, self.depth - rest, lanes, step, [zeros] * (rows[1] * columns[1]))
        if rest:
            sums = step(self.depth - lanes, sums, lanes - rest)
        self._store([totals_of(sums[first : first + lanes]) for first in range(0, len(sums), lanes)], rows, columns)

    def _store(self, totals: list[Value], rows: tuple[Index, int], columns: tuple[Index, int]) -> None:
        """Each run of totals that lie side by side in the result is one store."""
        (row, height), (column, width), result = rows, columns, self.ops[-1].attr
        moving, fixed = self.offset(result.offset, (self.shape[1], 1), {0: row, 1: column})
        places = [r * self.shape[1] + c for r in range(height) for c in range(width)]
        starts = [n for n in range(len(places)) if n % self.lanes == 0 or places[n] != places[n - 1] + 1]
        for start, stop in zip(starts, [*starts[1:], len(places)]):
            vector, first = totals[start // self.lanes], start % self.lanes
            run = self.code.shuffle(vector, vector, range(first, first + stop - start))
            self.code.store(run, self.pointer(result.buffer, self.dtype, moving, fixed + places[start]))
