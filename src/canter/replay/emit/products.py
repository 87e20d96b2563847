"""Kernels for small matrix products, with the elementwise work that follows them."""

from __future__ import annotations

from collections.abc import Callable

from canter.replay.emit.body import Body, Index, Position
from canter.replay.emit.ir import Value
from canter.replay.graph import Loop, View
from canter.replay.target import Target

_SHORT_EPILOGUE = 6


class ProductKernel(Body):
    """Keeps a tile of the result in registers while it runs along the depth.

    The names are those of the usual case, with vectors along the result's rows. In the other, the kernel computes the
    transposed product, and only the epilogue knows.
    """

    def __init__(self, loop: Loop, target: Target) -> None:
        super().__init__(loop)
        assert loop.product is not None
        left, right, across_rows, self.padded = loop.product
        self.left, self.right = (right.permute(1, 0), left.permute(1, 0)) if across_rows else (left, right)
        self.row_dim, self.column_dim = (1, 0) if across_rows else (0, 1)
        self.lanes = target.lanes(left.dtype)
        rows, columns = self.left.shape[0], self.right.shape[1]

        # Eight sums in flight keep two multiply-add units busy; the other registers hold operands.
        vectors = min(max(2, 8 // rows, target.registers // 8), -(-columns // self.lanes))
        tallest = min(rows, (target.registers * 3 // 4) // vectors, 8)
        heights = range(tallest, min(tallest, -(-8 // vectors)) - 1, -1)
        height = next((height for height in heights if rows % height == 0), tallest)
        self.spill = self.code.emit(f"alloca i8, i32 {height * vectors * 64}, align 64", left.dtype, pure=False).text

        def panel(column: Index, width: int) -> None:
            self._in_steps(rows, height, lambda row, tall: self._tile(row, column, tall, width))

        self._in_steps(columns, vectors * self.lanes, panel)

    def _in_steps(self, size: int, step: int, body: Callable[[Index, int], None]) -> None:
        """Covers `size` with `body(start, length)`: in whole steps, then what is left in one."""

        def whole_step(start: Index, _: list[Value]) -> list[Value]:
            body(start, step)
            return []

        whole = size - size % step
        self.code.loop(0, whole, step, whole_step, [])
        if whole < size:
            body(whole, size - whole)

    def _element(self, view: View, row: Index, column: Index, rows_on: int = 0) -> str:
        moving, fixed = self.offset(view.offset + rows_on * view.strides[0], view.strides, {0: row, 1: column})
        return self.pointer(view.buffer, view.dtype, moving, fixed)

    def _tile(self, row: Index, column: Index, height: int, width: int) -> None:
        code, dtype = self.code, self.left.dtype
        wide = -(-width // self.lanes) * self.lanes if self.padded else width

        def step(k: Index, sums: list[Value]) -> list[Value]:
            across = code.load(self._element(self.right, k, column), dtype, wide)
            return [
                code.fma(code.load(self._element(self.left, row, k, r), dtype), across, sums[r]) for r in range(height)
            ]

        sums = code.loop(0, self.left.shape[1], 1, step, [code.widen(code.const(0, dtype), wide)] * height)
        if self.cost <= _SHORT_EPILOGUE and all(not s or s[self.column_dim] <= 1 for s in self.strides):
            for r, total in enumerate(sums):
                self._epilogue(row + r, column, code.resize(total, width))
            return

        def one_row(r: Index, _: list[Value]) -> list[Value]:
            total = code.load(code.address(self.spill, dtype, r * wide), dtype, width)
            self._epilogue(row + r, column, total)
            return []

        for r, total in enumerate(sums):  # through memory, so that a long epilogue is compiled once
            code.store(total, code.address(self.spill, dtype, r * wide))
        code.loop(0, height, 1, one_row, [])

    def _epilogue(self, row: Index, column: Index, total: Value) -> None:
        at = Position({self.row_dim: row, self.column_dim: column}, self.column_dim, total.lanes)
        values: dict[int, Value] = {}
        for number, op in enumerate(self.ops):
            if op.code == "product":
                values[number] = total
            else:
                self.evaluate(number, at, values)
