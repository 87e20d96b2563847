"""Kernels for matrix products, with the elementwise work that follows them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from canter.replay.emit.body import Body, Position
from canter.replay.emit.ir import Index, Value
from canter.replay.graph import Loop, View
from canter.replay.target import Target

_SHORT_EPILOGUE = 6
_SHALLOW = 32


class Tiles(Body):
    """Keeps a tile of the result in registers while it runs along the depth.

    The names are those of the usual case, with vectors along the result's rows. In the other, the kernel computes the
    transposed product, and only the epilogue knows.
    """

    unroll = 2

    def __init__(self, loop: Loop, target: Target) -> None:
        super().__init__(loop, target)
        assert loop.product is not None
        left, right, across_rows, self.padded = loop.product
        self.left, self.right = (right.permute(1, 0), left.permute(1, 0)) if across_rows else (left, right)
        self.row_dim, self.column_dim = (1, 0) if across_rows else (0, 1)
        self.dtype, self.lanes = left.dtype, target.lanes(left.dtype)
        (self.rows, self.depth), self.columns = self.left.shape, self.right.shape[1]

        # Eight sums in flight keep two multiply-add units busy; the other registers hold operands.
        self.vectors = min(max(2, 8 // self.rows, target.registers // 8), -(-self.columns // self.lanes))
        self.tallest = min(self.rows, (target.registers * 3 // 4) // self.vectors, 8)
        self.width = self.vectors * self.lanes
        self.spill = self.code.allocate(self.tallest * self.width * self.dtype.itemsize)
        self.invariants: dict[int, Value] = {}
        """What is the same for every element, such as an optimizer's settings."""
        for number, (op, strides) in enumerate(zip(self.ops, self.strides)):
            is_pure = op.code not in ("product", "store", "check")
            if is_pure and not any(strides) and all(arg in self.invariants for arg in op.args):
                self.evaluate(number, Position({}), self.invariants)

    def element(self, view: View, row: Index, column: Index, ahead: int = 0) -> str:
        moving, fixed = self.offset(view.offset + ahead, view.strides, {0: row, 1: column})
        return self.pointer(view.buffer, view.dtype, moving, fixed)

    def in_place(self, column: Index) -> Callable[[Index, int], str]:
        return lambda k, deeper: self.element(self.right, k, column, deeper * self.right.strides[0])

    def whole_vectors(self, width: int) -> int:
        return -(-width // self.lanes) * self.lanes

    def multiply(
        self, row: Index, height: int, wide: int, depths: tuple[Index, Index], across: Callable[[Index, int], str]
    ) -> list[Value]:
        """The sums over a range of depths. `across(k, deeper)` is the address of `wide` numbers of `right`."""
        code, left, (first, stop) = self.code, self.left, depths

        def step(k: Index, sums: list[Value], count: int = 1) -> list[Value]:
            if count > 1:
                self.look_ahead(row, k)
            for deeper in range(count):
                vector = code.load(across(k, deeper), self.dtype, wide)
                aheads = [r * left.strides[0] + deeper * left.strides[1] for r in range(height)]
                numbers = (code.load(self.element(left, row, k, ahead), self.dtype) for ahead in aheads)
                sums = [code.fma(number, vector, total) for number, total in zip(numbers, sums)]
            return sums

        sums = [code.widen(code.const(0, self.dtype), wide)] * height
        if isinstance(first, Value) or isinstance(stop, Value):
            count = math.gcd(self.unroll, self.depth)
            return code.loop(first, stop, count, functools.partial(step, count=count), sums)
        count = self.unroll if self.depth >= _SHALLOW else 1
        whole = stop - (stop - first) % count
        sums = code.loop(first, whole, count, functools.partial(step, count=count), sums)
        return code.loop(whole, stop, 1, step, sums)

    def look_ahead(self, row: Index, k: Index) -> None:
        """Called once for each unrolled step along the depth."""

    def finish(self, row: Index, column: Index, width: int, sums: list[Value]) -> None:
        code, wide = self.code, sums[0].lanes
        if self.cost <= _SHORT_EPILOGUE and all(not s or s[self.column_dim] <= 1 for s in self.strides):
            for r, total in enumerate(sums):
                self._epilogue(row + r, column, code.resize(total, width))
            return

        def one_row(r: Index) -> None:
            self._epilogue(
                row + r, column, code.load(code.address(self.spill, self.dtype, r * wide), self.dtype, width)
            )

        for r, total in enumerate(sums):  # through memory, so that a long epilogue is compiled once
            code.store(total, code.address(self.spill, self.dtype, r * wide))
        code.repeat(0, len(sums), 1, one_row)

    def _epilogue(self, row: Index, column: Index, total: Value) -> None:
        at = Position({self.row_dim: row, self.column_dim: column}, self.column_dim, total.lanes)
        values = dict(self.invariants)
        for number, op in enumerate(self.ops):
            if op.code == "product":
                values[number] = total
            elif number not in values:
                self.evaluate(number, at, values)


class ProductKernel(Tiles):
    """For a product so small that its operands can be read where they lie, by one thread."""

    def __init__(self, loop: Loop, target: Target) -> None:
        super().__init__(loop, target)
        heights = range(self.tallest, min(self.tallest, -(-8 // self.vectors)) - 1, -1)
        height = next((height for height in heights if self.rows % height == 0), self.tallest)

        def panel(column: Index, width: int) -> None:
            self.cover(0, self.rows, self.rows, height, lambda row, tall: self._tile(row, column, tall, width))

        self.cover(0, self.columns, self.columns, self.width, panel)

    def _tile(self, row: Index, column: Index, height: int, width: int) -> None:
        wide = self.whole_vectors(width) if self.padded else width
        sums = self.multiply(row, height, wide, (0, self.depth), self.in_place(column))
        self.finish(row, column, width, sums)
