"""The kernel for a product over windows, with the elementwise work that follows it.

How the rows are cut into tasks changes no sum, so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from canter.replay.emit.blocks import LINE_BYTES, MOST_PREFETCHES
from canter.replay.emit.body import Body, Position
from canter.replay.emit.ir import Index, Value
from canter.replay.emit.workload import MOST_TASKS
from canter.replay.graph import NEAR_BYTES, Access, Loop, View
from canter.replay.target import Target
from canter.replay.windows import Axes, WindowProduct, size_of

BLOCK_BYTES = 64 << 10
"""For the sums of a block of rows, on the stack."""
MOST_UNROLLED = 9
FURTHEST_AHEAD = 256 << 10
"""Bytes. An image that is asked for any earlier may leave the second-level cache before its turn."""

Stream = tuple[str, int]
"""An address, and how many numbers from there a tile asks for."""


class WindowKernel(Body):
    """Keeps a tile of the result in registers. Each of its rows has a pointer of its own, to wherever its window is."""

    def __init__(self, loop: Loop, target: Target, threads: int) -> None:
        super().__init__(loop, target)
        assert isinstance(loop.product, WindowProduct)
        self.left, self.right, self.windows = loop.product.left, loop.product.right, loop.product.windows
        self.dtype, self.rows, self.columns = self.left.dtype, size_of(self.windows.rows), self.right.shape[1]
        code, groups, lanes = self.code, self.windows.group.count, target.lanes(self.dtype)
        vectors = min(target.registers // 8, math.ceil(self.columns / lanes))
        self.width, self.height = vectors * lanes, min(self.rows, target.registers * 3 // 4 // vectors, 8)

        tiles = math.ceil(self.rows / self.height)
        parts = math.ceil(min(4 * threads, MOST_TASKS) / groups) if threads > 1 else 1
        if self.windows.stretches:  # then a task is one block, which should be large
            most_tiles = max(BLOCK_BYTES // (self.height * self.columns * self.dtype.itemsize), 1)
            parts = max(parts, math.ceil(tiles / most_tiles))
        share = math.ceil(tiles / parts) * self.height
        parts = math.ceil(self.rows / share)
        self.block_rows = share if self.windows.stretches else self.height
        self.sums = code.allocate(self.block_rows * self.columns * self.dtype.itemsize)

        def task(number: Index) -> None:
            group, part = code.divide(number, parts)
            first = part * share
            last = self.end_of(first, share, self.rows)
            code.repeat(first, last, self.block_rows, lambda row: self._block(group, row))

        if threads > 1 and groups * parts > 1:
            self.tasks = groups * parts
            task(self.task)
        else:
            code.repeat(0, groups * parts, 1, task)

    def _distance(self, axes: Axes, position: Index, field: str) -> Index:
        """How far the walk along `axes` has moved by its step number `position`."""
        distance: Index = 0
        for axis in reversed(axes[1:]):
            position, index = self.code.divide(position, axis.count)
            distance = distance + index * getattr(axis, field)
        return distance + position * getattr(axes[0], field) if axes else 0

    def _at(self, pointer: str, *offsets: Index) -> str:
        for offset in offsets:
            pointer = self.code.address(pointer, self.dtype, offset)
        return pointer

    def _start(self, view: View) -> str:
        return self.pointer(view.buffer, view.dtype, None, view.offset)

    def _each_panel(self, body: Callable[[Index, int], object]) -> None:
        self.cover(0, self.columns, self.columns, self.width, body)

    def _block(self, group: Index, first: Index) -> None:
        code, windows, last = self.code, self.windows, self.end_of(first, self.block_rows, self.rows)

        def stretch(number: Index) -> None:
            left, right = (
                self._at(self._start(view), group * stride, self._distance(windows.stretches, number, field))
                for view, stride, field in [
                    (self.left, windows.group.left, "left"),
                    (self.right, windows.group.right, "right"),
                ]
            )

            def tiles(row: Index) -> None:
                # Rows past the end repeat the last one, and their sums are dropped.
                rows = [self._at_most(row + r, self.rows - 1) for r in range(self.height)]
                starts = [self._at(left, self._distance(windows.rows, each, "left")) for each in rows]
                sums = self._at(self.sums, (row - first) * self.columns if windows.stretches else 0)
                streams = self._next_image(group, number, row, first)
                self._each_panel(
                    lambda at, width: self._tile(starts, self._at(right, at), self._at(sums, at), width, streams)
                )

            code.repeat(first, last, self.height, tiles) if windows.stretches else tiles(first)

        def clear(row: Index) -> None:
            def zeros(column: Index, width: int) -> None:
                code.store(
                    code.widen(code.const(0, self.dtype), width), self._at(self.sums, row * self.columns, column)
                )

            self._each_panel(zeros)

        def finish(row: Index) -> None:
            sums = self._at(self.sums, (row - first) * self.columns)
            place = self._place(group, row)
            self._each_panel(
                lambda at, width: self._epilogue(place, at, code.load(self._at(sums, at), self.dtype, width))
            )

        if windows.stretches:
            code.repeat(0, self.block_rows, 1, clear)
        else:
            code.repeat(first, last, 1, lambda row: self._prefetch(self._place(group, row)))
        code.repeat(0, size_of(windows.stretches), 1, stretch)
        code.repeat(first, last, 1, finish)

    def _next_image(self, group: Index, stretch: Index, row: Index, first: Index) -> list[Stream]:
        """This tile's share of the next image to ask for. The processor sees no pattern in how windows are read."""
        windows, tiles = self.windows, self.block_rows // self.height
        if windows.stretches:
            image, steps, taken = windows.stretches[0], size_of(windows.stretches[1:]) * tiles, 1
            position = stretch * tiles + self.code.divide(row - first, self.height)[0]
        elif len(windows.rows) > 1:
            image, steps, taken, position = windows.rows[0], size_of(windows.rows[1:]), self.height, row
        else:
            return []
        images, step = self.code.divide(position, steps)
        streams = []
        for view, stride, by_group in [
            (self.left, image.left, windows.group.left),
            (self.right, image.right, windows.group.right),
        ]:
            if view.buffer.nbytes > NEAR_BYTES and 0 < stride * self.dtype.itemsize <= FURTHEST_AHEAD:
                pace = math.ceil(stride / steps)
                start = self._at(self._start(view), group * by_group, (images + 1) * stride, step * pace)
                streams.append((start, taken * pace))
        return streams

    def _ask_for(self, streams: list[Stream], part: Index, parts: int) -> None:
        for start, count in streams:
            each = math.ceil(count / parts)
            for ahead in range(0, each, LINE_BYTES // self.dtype.itemsize)[:MOST_PREFETCHES]:
                self.code.prefetch(self._at(start, part * each, ahead), soon=False)

    def _at_most(self, index: Index, limit: int) -> Index:
        return min(index, limit) if isinstance(index, int) else self.code.extreme("min", index, limit)

    def _place(self, group: Index, row: Index) -> Index:
        """Which row of the result that is."""
        return group * self.windows.group.row + self._distance(self.windows.rows, row, "row")

    def _tile(self, starts: list[str], right: str, sums: str, width: int, streams: list[Stream]) -> None:
        code, dtype = self.code, self.dtype

        def along(axes: Axes, lefts: list[str], right: str, totals: list[Value]) -> list[Value]:
            if not axes:
                vector = code.load(right, dtype, width)
                return [code.fma(code.load(left, dtype), vector, total) for left, total in zip(lefts, totals)]
            axis = axes[0]

            def step(k: Index, totals: list[Value]) -> list[Value]:
                if axes is self.windows.depth:
                    self._ask_for(streams, k, axis.count)
                moved = [self._at(left, k * axis.left) for left in lefts]
                return along(axes[1:], moved, self._at(right, k * axis.right), totals)

            if size_of(axes) > MOST_UNROLLED:
                return code.loop(0, axis.count, 1, step, totals)
            for k in range(axis.count):
                totals = step(k, totals)
            return totals

        zeros = [code.widen(code.const(0, dtype), width)] * self.height
        for r, total in enumerate(along(self.windows.depth, starts, right, zeros)):
            pointer = self._at(sums, r * self.columns)
            code.store(total + code.load(pointer, dtype, width) if self.windows.stretches else total, pointer)

    def _prefetch(self, row: Index) -> None:
        """Asks for what the epilogue will touch, so that it arrives while the tile is being multiplied."""
        streams = {
            op.attr: s for op, s in zip(self.ops, self.strides) if isinstance(op.attr, Access) and s[0] and s[1] == 1
        }
        for access, strides in streams.items():
            start = self.pointer(access.buffer, access.dtype, *self.offset(access.offset, strides, {0: row}))

            def line(column: Index, start: str = start, access: Access = access) -> None:
                self.code.prefetch(self.code.address(start, access.dtype, column))

            self.code.repeat(0, self.columns, LINE_BYTES // access.dtype.itemsize, line)

    def _epilogue(self, row: Index, column: Index, total: Value) -> None:
        at, values = Position({0: row, 1: column}, 1, total.lanes), {}
        for number, op in enumerate(self.ops):
            if op.code == "product":
                values[number] = total
            else:
                self.evaluate(number, at, values)
