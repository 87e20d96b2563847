"""Rules for two-dimensional convolutions and their gradients. Each is one product over windows, with no patch copied.

Images are [image, channel, height, width], with any strides. The results come channels-last, and are copied if their
views say otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch

from canter.replay.graph import Call, Node, View
from canter.replay.lower.builder import RULES, Builder, rule
from canter.replay.lower.expr import Expr, Unsupported, const, load
from canter.replay.windows import Axes, Axis, WindowProduct, Windows, size_of

LARGEST_WEIGHT = 1 << 18
"""Numbers. Every tile reads the whole weight, so one that outgrows the cache is left to the library."""
WIDEST = 1024
"""Channels. A tile's sums for all of them lie on the stack."""
LONGEST_STRETCH = 128
MOST_GROUPS = 8

Pair = tuple[int, int]
FORWARD, BACKWARD = torch.ops.aten.convolution.default, torch.ops.aten.convolution_backward.default


def is_native_convolution(node: Node) -> bool:
    """Whether it is a convolution, or the gradient of one, that these rules take."""
    if not isinstance(node, Call) or node.operator not in (FORWARD, BACKWARD):
        return False
    first = int(node.operator is BACKWARD)
    return _is_supported(*node.args[first : first + 9])


def _is_supported(
    x: View, weight: View, bias: Any, stride: list[int], pad: Any, gap: list[int], transposed: bool, _: Any, groups: int
) -> bool:
    if transposed or groups != 1 or len(x.shape) != 4 or x.dtype not in (torch.float32, torch.float64):
        return False
    is_modest = 0 < weight.size <= LARGEST_WEIGHT and max(weight.shape[0], weight.shape[1] * stride[-1]) <= WIDEST
    has_several_filters = weight.shape[0] > 1  # vectors run along the filters
    return is_modest and has_several_filters and x.size > 0 and 1 in (max(stride), max(gap))


def _pairs(*lists: Sequence[int]) -> list[Pair]:
    """ATen lets one number stand for the height's and the width's."""
    return [(numbers[0], numbers[-1]) for numbers in lists]


def allocate_channels_last(shape: Sequence[int], dtype: torch.dtype) -> View:
    images, channels, height, width = shape
    return View.allocate((images, height, width, channels), dtype).permute(0, 3, 1, 2)


def lies_like(view: View, other: View) -> bool:
    return view.strides_in(view.shape) == other.strides_in(other.shape)


def is_channels_last(view: View) -> bool:
    return len(view.shape) == 4 and lies_like(view, allocate_channels_last(view.shape, view.dtype))


def _copied(builder: Builder, source: View, target: View) -> View:
    """`source` if it lies as the fresh `target` does, or else `target`, filled from it."""
    if lies_like(source, target):
        return source._replace(strides=target.strides)
    builder.store(target, load(source))
    return target


def _matrix(view: View, rows: int, columns: int) -> View:
    """Dense memory, in the order that it lies in."""
    return view._replace(shape=(rows, columns), strides=(columns, 1))


def _framed(builder: Builder, x: View, before: Sequence[int], sizes: Sequence[int]) -> View:
    """`x` in images of `sizes`, after so many rows and columns of zeros. Whatever does not fit is cut off."""
    spans = [(max(-ahead, 0), min(have, size - ahead)) for ahead, have, size in zip(before, x.shape[2:], sizes)]
    for dim, (start, stop) in enumerate(spans, 2):
        x = x.narrow(dim, start, max(stop - start, 0))
    shape = (*x.shape[:2], *sizes)
    if x.shape == shape:
        return x
    framed = inside = (allocate_channels_last if x.strides[1] == 1 else View.allocate)(shape, x.dtype)
    for dim, ahead in enumerate(before, 2):
        start = min(max(ahead, 0), shape[dim])
        stop = start + x.shape[dim]
        for border in (inside.narrow(dim, 0, start), inside.narrow(dim, stop, shape[dim] - stop)):
            builder.store(border, const(0, x.dtype))
        inside = inside.narrow(dim, start, stop - start)
    builder.store(inside, load(x))
    return framed


def _padded(builder: Builder, x: View, padding: Pair) -> View:
    return _framed(builder, x, padding, [size + 2 * pad for size, pad in zip(x.shape[2:], padding)])


def _multiply(builder: Builder, out: View, left: View, right: View, windows: Windows, bias: View | None = None) -> None:
    value = Expr("product", out.dtype)
    product = WindowProduct.of(left, right, out.shape[1], windows)
    builder.store(out, value + load(bias) if bias else value, product=product)


def _axes(counts: Sequence[int], left: Sequence[int], field: str, unit: int = 1) -> Axes:
    """Axes with these strides in the left operand. For `field` they are dense, in steps of `unit`."""
    dense = [unit * math.prod(counts[dim + 1 :]) for dim in range(len(counts))]
    return tuple(Axis(count, step, **{field: other}) for count, step, other in zip(counts, left, dense))


def _strides(x: View, outer: int, factors: Pair) -> tuple[int, int, int]:
    return x.strides[outer], x.strides[2] * factors[0], x.strides[3] * factors[1]


@rule("convolution")
def _convolution(builder: Builder, out: View, x: View, weight: View, bias: View | None, *options: Any) -> None:
    if not _is_supported(x, weight, bias, *options):
        raise Unsupported
    stride, padding, dilation = _pairs(*options[:3])
    (images, filters, *size), patch = out.shape, weight.shape[1:]
    x, weight = _padded(builder, x, padding), _copied(builder, weight, View.allocate(weight.shape, x.dtype))
    by_column = _matrix(weight, filters, math.prod(patch)).permute(1, 0)
    by_column = _copied(builder, by_column, View.allocate(by_column.shape, x.dtype))
    rows = _axes((images, *size), _strides(x, 0, stride), "row")
    depth = _axes(patch, _strides(x, 1, dilation), "right", filters)
    result = out if is_channels_last(out) else allocate_channels_last(out.shape, x.dtype)
    _multiply(builder, _matrix(result, size_of(rows), filters), x, by_column, Windows(Axis(1), rows, (), depth), bias)
    if result is not out:
        builder.store(out, load(result))


@rule("convolution_backward")
def _convolution_backward(
    builder: Builder, of_x: View | None, of_weight: View | None, of_bias: View | None, grad: View, *args: Any
) -> None:
    """Whichever of the three nobody reads is dropped as dead code."""
    if not _is_supported(*args[:9]):
        raise Unsupported
    (x, weight), (stride, padding, dilation) = args[:2], _pairs(*args[3:6])
    grad = _copied(builder, grad, allocate_channels_last(grad.shape, grad.dtype))
    if of_bias:
        RULES["sum.dim_IntList"](builder, of_bias, grad, [0, 2, 3])
    if of_weight:
        _weight_gradient(builder, of_weight, grad, _padded(builder, x, padding), stride, dilation)
    if of_x:
        _input_gradient(builder, of_x, grad, weight, stride, padding, dilation)


def _largest_divisor(number: int, most: int) -> int:
    return next(divisor for divisor in range(max(most, 1), 0, -1) if number % divisor == 0)


def _split(axis: Axis, inner: int) -> tuple[Axis, Axis]:
    return Axis(axis.count // inner, *(stride * inner for stride in axis[1:])), axis._replace(count=inner)


def _weight_gradient(builder: Builder, out: View, grad: View, x: View, stride: Pair, dilation: Pair) -> None:
    """A sum over every pixel of the batch. Groups of images, which follow from the shape alone, are summed apart."""
    (images, filters, *size), patch = grad.shape, math.prod(out.shape[1:])
    rows = sorted(_axes(out.shape[1:], _strides(x, 1, dilation), "row"), key=lambda axis: -axis.left)
    batch, *outer, across = _axes((images, *size), _strides(x, 0, stride), "right", filters)
    group, batch = _split(batch, images // _largest_divisor(images, MOST_GROUPS))
    stretches, depth = [batch, *outer], [across]
    for dim in (1, 0):
        inner = _largest_divisor(stretches[dim].count, LONGEST_STRETCH // size_of(depth))
        stretches[dim], part = _split(stretches[dim], inner)
        depth.insert(0, part)
    parts = View.allocate((group.count, patch, filters), x.dtype)
    windows = Windows(group._replace(row=patch), tuple(rows), tuple(stretches), tuple(depth))
    _multiply(builder, _matrix(parts, group.count * patch, filters), x, grad, windows)

    total = View.allocate((patch, filters), x.dtype)
    builder.reduce("sum", load(parts), parts.shape, [0], total.unsqueeze(0))
    by_filter = View.allocate(out.shape, x.dtype).strides[1:]
    builder.store(out, load(total._replace(shape=out.shape, strides=(1, *(step * filters for step in by_filter)))))


def _input_gradient(
    builder: Builder, out: View, grad: View, weight: View, stride: Pair, padding: Pair, dilation: Pair
) -> None:
    """Pixel `stride * cell + phase` of the padded input gets `grad[cell - tap] * weight[stride * tap + phase]`.

    So this is a convolution of the gradient, from cells to all their phases. The vertical phases are groups of rows,
    and the horizontal ones lie side by side as columns.
    """
    (images, channels, *size), (filters, _, *kernel), dtype = out.shape, weight.shape, out.dtype
    taps = [math.ceil(extent / step) for extent, step in zip(kernel, stride)]
    first = [pad // step for pad, step in zip(padding, stride)]
    cells = [math.ceil((pad + n) / step) - start for pad, n, step, start in zip(padding, size, stride, first)]
    reach = [(count - 1) * gap for count, gap in zip(taps, dilation)]
    grad = _framed(builder, grad, [r - start for r, start in zip(reach, first)], [r + n for r, n in zip(reach, cells)])
    grad = grad.narrow(2, reach[0], cells[0]).narrow(3, reach[1], cells[1])

    weight = _framed(builder, weight, (0, 0), [count * step for count, step in zip(taps, stride)])
    by_filter, by_channel, down, across = weight.strides
    phases = weight._replace(
        shape=(stride[0], *taps, filters, stride[1], channels),
        strides=(down, down * stride[0], across * stride[1], by_filter, across, by_channel),
    )
    phases, columns = _copied(builder, phases, View.allocate(phases.shape, dtype)), stride[1] * channels

    _, down, across = _strides(grad, 0, dilation)
    depth = _axes((*taps, filters), (-down, -across, grad.strides[1]), "right", columns)
    image, line, cell = _axes((images, *cells), _strides(grad, 0, (1, 1)), "row")
    rows = image._replace(row=image.row * stride[0]), line._replace(row=line.row * stride[0]), cell
    group = Axis(stride[0], right=phases.strides[0], row=cells[1])
    shape = (images, channels, *(n * step for n, step in zip(cells, stride)))
    result = out if out.shape == shape and is_channels_last(out) else allocate_channels_last(shape, dtype)
    _multiply(builder, _matrix(result, result.size // columns, columns), grad, phases, Windows(group, rows, (), depth))
    if result is not out:
        top, left = (pad % step for pad, step in zip(padding, stride))
        builder.store(out, load(result.narrow(2, top, size[0]).narrow(3, left, size[1])))
