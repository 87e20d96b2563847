"""Stores the images that convolutions produce channels-last, as their kernels write them and as ATen pools fastest.

Only temporary buffers are reordered, and only those whose every user is known to care about values and not strides.
So weights, gradients, inputs and results lie as they do eagerly, and the recorded code has seen its usual strides.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from canter.replay.graph import Buffer, Call, Graph, Node, Place, View, every_node, rewrite_blocks
from canter.replay.images.convolutions import (
    BACKWARD,
    FORWARD,
    allocate_channels_last,
    is_channels_last,
    is_native_convolution,
    lies_like,
)
from canter.replay.lower import ignores_strides

_aten = torch.ops.aten
_SPATIAL_NAMES = ["max_pool2d_with_indices", "avg_pool2d", "_adaptive_avg_pool2d", "adaptive_max_pool2d"]
_SPATIAL_NAMES += ["upsample_nearest2d", "upsample_bilinear2d"]
_SPATIAL = {getattr(_aten, name + end).default for name in _SPATIAL_NAMES for end in ("", "_backward")}
_SPATIAL |= {_aten.constant_pad_nd.default}
"""These have channels-last kernels, and some of those expect all of their images to lie the same way."""
_POOLS: dict[Any, Any] = {
    _aten.max_pool2d_with_indices.default: (_aten.max_pool2d_with_indices.out, "out", "indices"),
    _aten.max_pool2d_with_indices_backward.default: (_aten.max_pool2d_with_indices_backward.grad_input, "grad_input"),
    _aten.avg_pool2d.default: (_aten.avg_pool2d.out, "out"),
    _aten.avg_pool2d_backward.default: (_aten.avg_pool2d_backward.grad_input, "grad_input"),
}
"""The overloads that write where they are told to, and their names for those places."""


class _Order(NamedTuple):
    """A buffer that was recorded as [image, channel, pixel], and is to be [image, pixel, channel]."""

    channels: int
    pixels: int

    def move(self, view: View) -> View | None:
        """The same elements in the new order, if strides can express that: they cannot once it is flattened."""
        image = self.channels * self.pixels

        def split(distance: int) -> tuple[int, int]:
            return divmod(distance % image, self.pixels)

        def moved(distance: int) -> int:
            channel, pixel = split(distance)
            return distance - distance % image + pixel * self.channels + channel

        last_channel, last_pixel = split(view.offset)
        for count, stride in zip(view.shape, view.strides):
            channel, pixel = split(stride)
            last_channel, last_pixel = last_channel + (count - 1) * channel, last_pixel + (count - 1) * pixel
        if not view.size or last_channel >= self.channels or last_pixel >= self.pixels:
            return None
        return view._replace(offset=moved(view.offset), strides=tuple(map(moved, view.strides)))


def _is_image(value: Any) -> bool:
    return isinstance(value, View) and len(value.shape) == 4 and value.size > 0


def store_channels_last(graph: Graph) -> None:
    orders = _choose_orders(graph)

    def move(view: View) -> View:
        return (orders[view.buffer].move(view) if view.buffer in orders else None) or view

    def rewrite(node: Node) -> list[Node]:
        if not isinstance(node, Call) or orders.keys().isdisjoint(node.reads() + node.writes()):
            return [node]
        call = _with_views(node, move)
        return _with_channels_last_operands(call) if _is_spatial(call) else [call]

    if orders:
        graph.nodes = rewrite_blocks(graph.nodes, lambda nodes: [new for node in nodes for new in rewrite(node)])


def _is_spatial(call: Call) -> bool:
    return call.operator in _SPATIAL and _is_image(call.args[0])


def _views(call: Call) -> list[View]:
    values = [*call.args, *call.kwargs.values(), *call.results, *call.mutated]
    return [item for value in values for item in (value if type(value) is list else [value]) if isinstance(item, View)]


def _with_views(call: Call, change: Callable[[View], View]) -> Call:
    def changed(value: Any) -> Any:
        if type(value) is list:
            return list(map(changed, value))
        return change(value) if isinstance(value, View) else value

    args, kwargs = tuple(map(changed, call.args)), {name: changed(value) for name, value in call.kwargs.items()}
    results, mutated = changed(call.results), changed(call.mutated)
    return dataclasses.replace(call, args=args, kwargs=kwargs, results=results, mutated=mutated)


def _images(call: Call) -> list[View]:
    """Those of its tensors that are worth storing alike. A convolution reads its input well in any order."""
    views: list[Any] = _views(call)
    if call.operator in (FORWARD, BACKWARD):
        views = [call.results[0], call.args[0] if call.operator is BACKWARD else None]
    return list(filter(_is_image, views))


def _takes_any_order(call: Call) -> bool:
    if call.operator in (FORWARD, BACKWARD):
        return is_native_convolution(call)  # on channels-last images oneDNN gets some shapes wrong
    if call.operator in (_aten.native_batch_norm.default, _aten.native_batch_norm_backward.default):
        return _is_image(call.args[0]) and call.args[0].dtype in (torch.float32, torch.float64)
    return _is_spatial(call) or ignores_strides(call)


def _choose_orders(graph: Graph) -> dict[Buffer, _Order]:
    """Spreads the order from the convolutions, through each operator that can do without the recorded one."""
    waiting: list[Any] = list(filter(is_native_convolution, every_node(graph.nodes)))
    if not waiting:
        return {}
    users: dict[Buffer, list[Call]] = defaultdict(list)
    views: dict[Buffer, list[View]] = defaultdict(list)
    fixed: set[Buffer] = set()
    for node in every_node(graph.nodes):
        if not isinstance(node, Call):
            fixed.update(node.reads(), node.writes())
            continue
        if not _takes_any_order(node):
            fixed.update(node.reads(), node.writes())
        for view in _views(node):
            users[view.buffer].append(node)
            views[view.buffer].append(view)

    orders: dict[Buffer, _Order] = {}
    seen = set(waiting)
    while waiting:
        for image in _images(waiting.pop()):
            buffer, (_, channels, height, width) = image.buffer, image.shape
            if buffer in fixed or buffer.place is not Place.TEMPORARY:
                continue
            order = _Order(channels, height * width)
            fits = buffer.nbytes % (channels * height * width * image.dtype.itemsize) == 0
            if not (fits and lies_like(image, View.allocate(image.shape, image.dtype))):
                continue
            fixed.add(buffer)
            if all(view.dtype == image.dtype and order.move(view) for view in views[buffer]):
                orders[buffer] = order
                waiting += [call for call in dict.fromkeys(users[buffer]) if call not in seen]
                seen.update(users[buffer])
    return orders


def _with_channels_last_operands(call: Call) -> list[Node]:
    """ATen picks its kernel by strides, even those of axes of length one, so each image gets exactly the usual ones."""
    copies: list[Node] = []

    def spelled(view: View) -> View:
        is_so = is_channels_last(view)
        return view._replace(strides=allocate_channels_last(view.shape, view.dtype).strides) if is_so else view

    def converted(value: Any) -> Any:
        if not _is_image(value) or is_channels_last(value):
            return value
        target = allocate_channels_last(value.shape, value.dtype)
        copies.append(Call(_aten.clone.default, (value,), {}, [target], []))
        return target

    call = dataclasses.replace(call, args=tuple(map(converted, call.args)))
    return [*copies, _pooling_in_place(_with_views(call, spelled))]


def _pooling_in_place(call: Call) -> Call:
    results: list[Any] = call.results
    if call.operator not in _POOLS or not all(map(is_channels_last, [call.args[0], *results])):
        return call
    operator, *names = _POOLS[call.operator]
    kwargs = call.kwargs | dict(zip(names, results))
    return dataclasses.replace(call, operator=operator, kwargs=kwargs, results=[], mutated=results)
