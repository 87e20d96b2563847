"""Kernels for large matrix products: cut into blocks that suit the caches, each of which is a task for any thread.

How a product is cut changes no sum: every element adds its terms in order, in stretches that the depth alone decides.
"""

from __future__ import annotations

from collections.abc import Callable

from canter.replay.emit.ir import Index, Value
from canter.replay.emit.products import Tiles
from canter.replay.emit.transpose import BLOCK, transposed
from canter.replay.emit.workload import MOST_TASKS
from canter.replay.graph import NEAR_BYTES, Access, Loop
from canter.replay.target import Target

PACKED_BYTES = 128 << 10
"""For a block of `right`, on the stack: it stays in any second-level cache, and a thread on macOS has 512 KB."""
PARTIAL_BYTES = 32 << 10
"""For the sums of a block between two stretches of depth, also on the stack."""
DEEPEST = 1024
ROWS_PER_PACKING = 256
"""With this many rows to use it, packing `right` is a few percent of the work."""
LINE_BYTES = 64
MOST_PREFETCHES = 32


def _ceil(size: int, step: int) -> int:
    return -(-size // step)


def _even_step(size: int, most: int, unit: int) -> int:
    """The multiple of `unit` that cuts `size` most evenly into as few parts as a step of about `most` would."""
    return _ceil(_ceil(size, _ceil(size, max(most, unit))), unit) * unit


def needs_blocks(loop: Loop) -> bool:
    assert loop.product is not None
    vectors = loop.product.left.permute(1, 0) if loop.product.across_rows else loop.product.right
    return vectors.strides[1] != 1 or vectors.size * vectors.dtype.itemsize > NEAR_BYTES or vectors.shape[0] > DEEPEST


class BlockedProductKernel(Tiles):
    """A task copies its columns of `right` into panels, each as wide as a tile, and runs its rows past them.

    That transposes a layer's weights where need be. It also ends strides that are powers of two, with which a whole
    column would compete for a few sets of the cache.
    """

    unroll = BLOCK

    def __init__(self, loop: Loop, target: Target, threads: int) -> None:
        super().__init__(loop, target)
        code, itemsize = self.code, self.dtype.itemsize
        is_far = self.depth * self.right.strides[0] * itemsize > NEAR_BYTES and self.right.strides[0] > 2 * self.width
        repaying_tiles = 2 * _ceil(self.width * itemsize, LINE_BYTES)  # a wide panel suffers less from its stride
        self.packs = self.right.strides[1] != 1 or (is_far and self.rows > repaying_tiles * self.tallest)
        self.stretch = _even_step(self.depth, min(DEEPEST, PACKED_BYTES // (self.width * itemsize)), BLOCK)
        self.block_rows, self.block_columns = self._block_shape(threads)
        if self.packs:
            self.panels = code.allocate(self.stretch * self.block_columns * itemsize)
        if self.stretch < self.depth:
            self.partial = code.allocate(self.block_rows * self.block_columns * itemsize)
        row_blocks = _ceil(self.rows, self.block_rows)
        tasks = row_blocks * _ceil(self.columns, self.block_columns)

        def task(number: Index) -> None:
            row, column = (code.divide(number, row_blocks)[::-1]) if row_blocks > 1 else (0, number)
            self._block(row * self.block_rows, column * self.block_columns if tasks > row_blocks else 0)

        if threads > 1 and tasks > 1:
            self.tasks = tasks
            task(self.task)
        else:
            code.repeat(0, tasks, 1, task)

    def _block_shape(self, threads: int) -> tuple[int, int]:
        """Several tasks for each thread that the work repays, so that a slow thread holds nobody up for long."""
        itemsize = self.dtype.itemsize
        area = self.rows * self.columns // (min(2 * threads, MOST_TASKS) if threads > 1 else 1)
        if self.stretch < self.depth:
            area = min(area, PARTIAL_BYTES // itemsize)
        widest = PACKED_BYTES // (self.stretch * itemsize) // self.width * self.width
        if self.packs:
            widest = min(widest, area // min(self.rows, 2 * ROWS_PER_PACKING))
        else:
            widest = min(widest, area // self.tallest)
        columns = _even_step(self.columns, widest // self.width * self.width, self.width)
        rows = max(area // columns, ROWS_PER_PACKING if self.packs else 1)
        if self.stretch < self.depth:
            rows = min(rows, PARTIAL_BYTES // (columns * itemsize))
        return _even_step(self.rows, rows, self.tallest), columns

    def _block(self, first_row: Index, first_column: Index) -> None:
        rows = first_row, self.end_of(first_row, self.block_rows, self.rows), self.rows, self.tallest
        columns = first_column, self.end_of(first_column, self.block_columns, self.columns), self.columns, self.width

        def stretch(first: Index) -> None:
            depths = first, self.end_of(first, self.stretch, self.depth)

            def panel(column: Index) -> str:
                return self.code.address(self.panels, self.dtype, (column - first_column) * self.stretch)

            def tile(row: Index, height: int, column: Index, width: int) -> None:
                self._prefetch_results(row, height, column, width)
                wide = self.whole_vectors(width) if self.packs or self.padded else width
                across = self.in_place(column)
                if self.packs:
                    self._prefetch_panel(row - first_row, column + self.block_columns)
                    across = self._in_panel(panel(column), first, wide)
                sums = self.multiply(row, height, wide, depths, across)
                if self.stretch < self.depth:
                    sums = self._add_earlier(
                        sums, (row - first_row) * self.block_columns + column - first_column, first
                    )
                self.code.when_equal(depths[1], self.depth, lambda: self.finish(row, column, width, sums))

            if self.packs:
                self.cover(*columns, lambda column, width: self._pack(panel(column), depths, column, width))
            self.cover(*rows, lambda row, height: self.cover(*columns, lambda *at: tile(row, height, *at)))

        self.code.repeat(0, self.depth, self.stretch, stretch)

    def _in_panel(self, panel: str, first: Index, wide: int) -> Callable[[Index, int], str]:
        code, dtype = self.code, self.dtype
        return lambda k, deeper: code.address(code.address(panel, dtype, (k - first) * wide), dtype, deeper * wide)

    def _pack(self, panel: str, depths: tuple[Index, Index], column: Index, width: int) -> None:
        """Lanes beyond `width` repeat a column or hold zeros; their sums are dropped."""
        code, right, wide = self.code, self.right, self.whole_vectors(width)
        packed = self._in_panel(panel, depths[0], wide)

        def source(k: Index, lane: int) -> str:
            return self.element(right, k, column, min(lane, width - 1) * right.strides[1])

        def one(k: Index) -> None:
            if right.strides[1] == 1:
                vector = code.load(source(k, 0), self.dtype, width)
                code.store(code.resize(vector, wide), packed(k, 0))
            else:
                target = packed(k, 0)
                code.store(code.widen(code.const(0, self.dtype), wide), target)

                def copy(lane: Index) -> None:
                    number = code.load(self.element(right, k, column + lane), self.dtype)
                    code.store(number, code.address(target, self.dtype, lane))

                code.repeat(0, width, 1, copy)

        def several(k: Index, count: int) -> None:
            if count < BLOCK:
                code.repeat(k, k + count, 1, one)
                return
            for first in range(0, wide, self.lanes):

                def load(lane: int, first: int = first) -> Value:
                    return code.load(source(k, first + lane), self.dtype, BLOCK)

                for deeper, vector in enumerate(transposed(load, self.lanes)):
                    code.store(vector, code.address(packed(k, deeper), self.dtype, first))

        if right.strides[1] != 1 and right.strides[0] == 1 and self.lanes >= BLOCK:
            self.cover(*depths, self.depth, BLOCK, several)
        else:
            code.repeat(*depths, 1, one)

    def _add_earlier(self, sums: list[Value], position: Index, first: Index) -> list[Value]:
        code, totals = self.code, []
        assert isinstance(first, Value)
        for r, total in enumerate(sums):
            pointer = code.address(code.address(self.partial, self.dtype, position), self.dtype, r * self.block_columns)
            totals.append(code.select(first > 0, total + code.load(pointer, self.dtype, total.lanes), total))
            code.store(totals[-1], pointer)
        return totals

    # Much of what a task reads was last written by another core, in rows too short for the processor to see a pattern.

    def look_ahead(self, row: Index, k: Index) -> None:
        """Asks for the rows of the next tile."""
        if self.packs and self.left.strides == (self.depth, 1) and self.stretch >= self.depth:
            for ahead in range(0, self.unroll * self.tallest, LINE_BYTES // self.dtype.itemsize):
                self.code.prefetch(self.element(self.left, row, k * self.tallest, self.tallest * self.depth + ahead))

    def _prefetch_panel(self, rows_done: Index, column: Index) -> None:
        """Asks, a little with each tile, for columns that this thread is likely to pack next."""
        code, right, line = self.code, self.right, LINE_BYTES // self.dtype.itemsize
        each = _ceil(self.depth * self.tallest, self.block_rows)
        aheads = range(0, self.width, line)
        is_dense = right.strides == (1, self.depth)
        if self.stretch < self.depth or each * len(aheads) > MOST_PREFETCHES or not (is_dense or right.strides[1] == 1):
            return
        first = code.divide(rows_done, self.tallest)[0] * each

        def ask(step: Index) -> None:
            k = (first + step) * (self.width if is_dense else 1)
            for ahead in aheads:
                code.prefetch(self.element(right, k, column, ahead), soon=False)

        code.repeat(0, each, 1, ask)

    def _prefetch_results(self, row: Index, height: int, column: Index, width: int) -> None:
        """Asks for what the epilogue will touch, so that it arrives while the tile is being multiplied."""
        accesses = {}
        written = {op.attr for op in self.ops if op.code == "store"}
        for op, strides in zip(self.ops, self.strides):
            if isinstance(op.attr, Access) and strides[self.column_dim] == 1 and strides[self.row_dim]:
                accesses[op.attr] = strides
        for access, strides in accesses.items():
            moving, fixed = self.offset(access.offset, strides, {self.row_dim: row, self.column_dim: column})
            for r in range(height):
                for ahead in range(0, width, LINE_BYTES // access.dtype.itemsize):
                    position = fixed + r * strides[self.row_dim] + ahead
                    pointer = self.pointer(access.buffer, access.dtype, moving, position)
                    self.code.prefetch(pointer, to_write=access in written)
