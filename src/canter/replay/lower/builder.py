"""Turns expressions into loops, and keeps the table of lowering rules."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from canter.replay.graph import (
    WRITES,
    Access,
    Buffer,
    Failure,
    Loop,
    Op,
    Place,
    Product,
    Shape,
    View,
    Walk,
    merged_walk,
)
from canter.replay.lower.expr import Expr, Unsupported, load
from canter.replay.target import Target

Rule = TypeVar("Rule", bound=Callable[..., None])
RULES: dict[str, Callable[..., None]] = {}
"""By ATen name. A rule takes a builder, the view of each result, and then the operator's own arguments."""


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


class Builder:
    """Collects the loops that stand for one operator."""

    def __init__(self, target: Target, constants: dict[Buffer, Expr]) -> None:
        self.target = target
        self.loops: list[Loop] = []
        self._constants = constants

    def store(self, view: View, value: Expr, *, offset: Expr | None = None, product: Product | None = None) -> None:
        if any(count > 1 and stride == 0 for count, stride in zip(view.shape, view.strides)):
            raise Unsupported
        effect = Expr("store", view.dtype, (value.to(view.dtype), *([] if offset is None else [offset])), view)
        self._add(effect, view.shape, None if product else view, product)

    def temporary(self, shape: Shape, value: Expr) -> Expr:
        view = View.allocate(shape, value.dtype)
        self.store(view, value)
        return load(view)

    def reduce(self, kind: str, value: Expr, shape: Shape, dims: Collection[int], into: View | None = None) -> Expr:
        """The sum, max or min of `value` over `dims` of `shape`. Those dimensions stay, with size 1."""
        kept = tuple(1 if dim in dims else count for dim, count in enumerate(shape))
        view = into or View.allocate(kept, value.dtype)
        if math.prod(shape) == 0:
            raise Unsupported
        if kept == shape:
            self.store(view, value)
        else:
            self._add(Expr(f"reduce_{kind}", value.dtype, (value,), view), shape, _largest_load(value))
        return load(view)

    def check(self, condition: Expr, shape: Shape, failure: Failure) -> None:
        self._add(Expr("check", torch.bool, (condition,), failure), shape, _largest_load(condition))

    def _add(self, effect: Expr, shape: Shape, leader: View | None, product: Product | None = None) -> None:
        """Adds a loop that visits `shape` in the order in which `leader` lies in memory."""
        if math.prod(shape) == 0:
            return
        order = list(range(len(shape)))
        if leader is not None:
            strides = leader.strides_in(shape)
            if all(stride or count == 1 for count, stride in zip(shape, strides)):
                order.sort(key=lambda dim: -strides[dim])

        def walk(view: View) -> Walk:
            strides = view.strides_in(shape)
            return merged_walk([(shape[dim], strides[dim]) for dim in order])

        ops: list[Op] = []
        positions: dict[int, int] = {}

        def flatten(expr: Expr) -> int:
            if id(expr) not in positions:
                source = expr
                if expr.code == "load" and (known := self._constants.get(expr.attr.buffer)):
                    source = known if known.dtype == expr.dtype else expr
                attr: Any = source.attr
                if isinstance(attr, View):
                    is_iota = source.code == "iota"
                    attr = walk(attr) if is_iota else Access(attr.buffer, attr.dtype, attr.offset, walk(attr))
                ops.append(Op(source.code, source.dtype, tuple(map(flatten, source.args)), attr))
                positions[id(expr)] = len(ops) - 1
            return positions[id(expr)]

        flatten(effect)
        loop = Loop(math.prod(shape), ops, product)
        _refuse_overlap(loop)
        self.loops.append(loop)


def _largest_load(expr: Expr) -> View | None:
    views = [expr.attr] if expr.code == "load" else [_largest_load(arg) for arg in expr.args]
    return max((view for view in views if view is not None), key=lambda view: view.size, default=None)


def _refuse_overlap(loop: Loop) -> None:
    """A loop may overwrite only the element that it has just read; ATen knows what to do about the rest."""
    last = loop.ops[-1]
    if last.code not in WRITES:
        return
    buffer = last.attr.buffer
    if loop.product and buffer in (loop.product.left.buffer, loop.product.right.buffer):
        raise Unsupported
    for op in loop.ops:
        if op.code == "load" and op.attr.buffer is buffer:
            indexed = op.args or len(last.args) > 1
            if indexed or (op.attr != last.attr and op.attr.overlaps(last.attr)):
                raise Unsupported


def constant_filled_by(loop: Loop) -> Expr | None:
    """The number that `loop` writes over the whole of a temporary buffer, if that is all it does."""
    if [op.code for op in loop.ops] != ["const", "store"]:
        return None
    value, access = loop.ops[0], loop.ops[1].attr
    whole = loop.size * access.dtype.itemsize == access.buffer.nbytes and access.buffer.place is Place.TEMPORARY
    return Expr("const", value.dtype, attr=value.attr) if whole else None
