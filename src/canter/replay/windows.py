"""Matrix products whose left operand is read straight from the overlapping windows of an image."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from canter.replay.graph import Product, View


class Axis(NamedTuple):
    """A count, and how far each step of it moves through the two operands and through the rows of the result."""

    count: int  # type: ignore[assignment]
    left: int = 0
    right: int = 0
    row: int = 0


Axes = tuple[Axis, ...]
"""From outermost to innermost."""


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.count for axis in axes)


def merged(axes: Iterable[Axis]) -> Axes:
    """The same walk on as few axes as will do."""
    kept: list[Axis] = []
    for axis in axes:
        if kept and kept[-1][1:] == tuple(stride * axis.count for stride in axis[1:]):
            kept[-1] = axis._replace(count=kept[-1].count * axis.count)
        elif axis.count > 1:
            kept.append(axis)
    return tuple(kept)


class Windows(NamedTuple):
    """Each row of the result is `left[...] * right[... : ... + columns]`, summed over `stretches` and `depth`."""

    group: Axis
    """Rows that are in different groups read different parts of `right`."""
    rows: Axes
    stretches: Axes
    """The outer axes of a long sum. All of a block's rows finish one stretch, while it is cached, before the next."""
    depth: Axes


class WindowProduct(Product):
    """To the other passes it is any product. Its operands have no strides, so that no other kernel can run it."""

    windows: Windows

    @classmethod
    def of(cls, left: View, right: View, columns: int, windows: Windows) -> WindowProduct:
        rows, depth = windows.group.count * size_of(windows.rows), size_of(windows.stretches + windows.depth)
        left, right = left._replace(shape=(rows, depth), strides=()), right._replace(shape=(depth, columns), strides=())
        product = cls(left, right, across_rows=False, padded=False)
        product.windows = Windows(windows.group, *map(merged, windows[1:]))
        return product
