"""Rules for operators that reduce, alone or on the way to a softmax, a norm or a loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from canter.replay.graph import Shape, View
from canter.replay.lower.activations import log_sigmoid
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, Unsupported, iota, load, where
from canter.replay.lower.pointwise import operand

Dims = int | Sequence[int] | None
LONGEST_SUM = 1 << 12
"""Beyond this many terms, ATen's cascaded float32 sum is noticeably more exact than a running one."""


class Reducer:
    """Reductions over the same dimensions of one shape."""

    def __init__(self, builder: Builder, shape: Shape, dims: Dims) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(len(shape))
        self.builder, self.shape = builder, shape
        self.dims = sorted(dim % len(shape) for dim in listed) if shape else []
        self.count = math.prod(shape[dim] for dim in self.dims)

    def __call__(self, kind: str, value: Expr, into: View | None = None) -> Expr:
        if kind == "sum" and self.count > LONGEST_SUM and value.dtype == torch.float32:
            return self.builder.reduce(kind, value.to(torch.float64), self.shape, self.dims).to(torch.float32)
        return self.builder.reduce(kind, value, self.shape, self.dims, into)

    def mean(self, value: Expr) -> Expr:
        return self("sum", value) / self.count

    def kept(self, out: View) -> View:
        """`out` with the reduced dimensions in it, whether or not the operator keeps them."""
        if len(out.shape) < len(self.shape):
            for dim in self.dims:
                out = out.unsqueeze(dim)
        return out

    def finish(self, out: View, value: Expr) -> None:
        self.builder.store(self.kept(out), value)

    def directly(self, out: View, kind: str, value: Expr) -> None:
        """Reduces straight into `out` where that is possible, which saves a pass."""
        result = self(kind, value, self.kept(out) if out.dtype == value.dtype else None)
        if result.code != "load" or result.attr.buffer is not out.buffer:
            self.finish(out, result)


def _simple(kind: str, *names: str) -> None:
    @rule(*names)
    def reduce(builder: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False, **_: Any) -> None:
        if kind == "sum" and out.dtype == torch.bool:
            raise Unsupported
        Reducer(builder, x.shape, dims).directly(out, kind, operand(x, out.dtype))


_simple("sum", "sum", "sum.dim_IntList")
_simple("max", "max", "amax")
_simple("min", "min", "amin")


def _logical(kind: str, *names: str) -> None:
    @rule(*names)
    def reduce(builder: Builder, out: View, x: View, dim: int | None = None, keepdim: bool = False) -> None:
        Reducer(builder, x.shape, dim).directly(out, kind, operand(x, torch.bool))


_logical("min", "all", "all.dim", "_is_all_true")
_logical("max", "any", "any.dim", "_is_any_true")


@rule("mean", "mean.dim")
def _mean(builder: Builder, out: View, x: View, dims: Dims = None, keepdim: bool = False, **_: Any) -> None:
    over = Reducer(builder, x.shape, dims)
    over.finish(out, over.mean(operand(x, out.dtype)))


def _spread(name: str, finish: Callable[[Expr], Expr]) -> None:
    @rule(name)
    def spread(
        builder: Builder, out: View, x: View, dims: Dims = None, correction: float | None = None, keepdim: bool = False
    ) -> None:
        over = Reducer(builder, x.shape, dims)
        value = load(x).to(torch.float64)  # as ATen does; in float32 a large mean swamps a small spread
        if x.dtype == torch.float64:  # their mean is rounded, yet equal numbers must have no spread
            value = value - load(x._replace(shape=over.kept(out).shape))
        deviation = value - over.mean(value)
        freedom = max(over.count - (1 if correction is None else correction), 0)
        over.finish(out, finish(over("sum", deviation * deviation) / freedom))


_spread("var.correction", lambda variance: variance)
_spread("std.correction", Expr.sqrt)


@rule("linalg_vector_norm")
def _norm(
    builder: Builder, out: View, x: View, order: Number = 2, dims: Dims = None, keepdim: bool = False, **_: Any
) -> None:
    over, value = Reducer(builder, x.shape, dims), operand(x, out.dtype)
    if order == 2:
        over.finish(out, over("sum", value * value).sqrt())
    elif order in (1, math.inf):
        over.directly(out, "sum" if order == 1 else "max", abs(value))
    else:
        raise Unsupported


def _extreme(kind: str) -> None:
    def locate(builder: Builder, x: View, dim: int | None, values: View | None, indices: View) -> None:
        over = Reducer(builder, x.shape, dim)
        if len(over.dims) != 1:
            raise Unsupported
        value, position = load(x), iota(over.count, len(x.shape) - over.dims[0] - 1)
        best = over(kind, value, values and over.kept(values))
        over.directly(indices, "min", where(value.eq(best) | value.ne(value), position, over.count))

    rule(f"arg{kind}")(lambda builder, out, x, dim=None, keepdim=False: locate(builder, x, dim, None, out))
    rule(f"{kind}.dim")(lambda builder, out, indices, x, dim, keepdim=False: locate(builder, x, dim, out, indices))


_extreme("max")
_extreme("min")


# Softmax and its relatives


@rule("logsumexp")
def _logsumexp(builder: Builder, out: View, x: View, dims: Dims, keepdim: bool = False) -> None:
    over, value = Reducer(builder, x.shape, dims), operand(x, out.dtype)
    largest = over("max", value)
    shift = where(abs(largest).eq(math.inf), 0, largest)
    over.finish(out, over("sum", (value - shift).exp()).log() + shift)


@rule("_softmax")
def _softmax(builder: Builder, out: View, x: View, dim: int, half_to_float: bool) -> None:
    over = Reducer(builder, x.shape, dim)
    weight = builder.temporary(x.shape, (load(x) - over("max", load(x))).exp())
    builder.store(out, weight / over("sum", weight))


@rule("_log_softmax")
def _log_softmax(builder: Builder, out: View, x: View, dim: int, half_to_float: bool) -> None:
    over = Reducer(builder, x.shape, dim)
    shifted = load(x) - over("max", load(x))
    builder.store(out, shifted - over("sum", shifted.exp()).log())


@rule("_softmax_backward_data")
def _softmax_backward(builder: Builder, out: View, grad: View, y: View, dim: int, dtype: torch.dtype) -> None:
    builder.store(out, load(y) * (load(grad) - Reducer(builder, y.shape, dim)("sum", load(grad) * load(y))))


@rule("_log_softmax_backward_data")
def _log_softmax_backward(builder: Builder, out: View, grad: View, y: View, dim: int, dtype: torch.dtype) -> None:
    builder.store(out, load(grad) - load(y).exp() * Reducer(builder, y.shape, dim)("sum", load(grad)))


# Layer normalisation


@rule("native_layer_norm")
def _layer_norm(
    builder: Builder,
    out: View,
    mean: View,
    scale: View,
    x: View,
    normalized: Sequence[int],
    weight: View | None,
    bias: View | None,
    eps: float,
) -> None:
    over = Reducer(builder, x.shape, range(-len(normalized), 0))
    over.finish(mean, over.mean(load(x)))
    centred = load(x) - load(mean)
    over.finish(scale, 1 / (over.mean(centred * centred) + eps).sqrt())
    value = centred * load(scale) * (load(weight) if weight else 1)
    builder.store(out, value + load(bias) if bias else value)


@rule("native_layer_norm_backward")
def _layer_norm_backward(
    builder: Builder,
    x_grad: View | None,
    weight_grad: View | None,
    bias_grad: View | None,
    grad: View,
    x: View,
    normalized: Sequence[int],
    mean: View,
    scale: View,
    weight: View | None,
    *_: Any,
) -> None:
    batch_dims = len(x.shape) - len(normalized)
    if not batch_dims:
        raise Unsupported
    features = Reducer(builder, x.shape, range(batch_dims, len(x.shape)))
    batch = Reducer(builder, x.shape, range(batch_dims))
    standard = (load(x) - load(mean)) * load(scale)
    if x_grad:
        weighted = load(grad) * (load(weight) if weight else 1)
        projected = weighted - features.mean(weighted) - standard * features.mean(weighted * standard)
        builder.store(x_grad, projected * load(scale))
    if weight_grad:
        batch.directly(weight_grad, "sum", load(grad) * standard)
    if bias_grad:
        batch.directly(bias_grad, "sum", load(grad))


# Losses. `reduction` is 0 for none, 1 for the mean and 2 for the sum.


def _finish_loss(builder: Builder, out: View, x: View, target: View, per_element: Expr, reduction: int) -> None:
    if x.shape != target.shape:
        raise Unsupported
    over = Reducer(builder, x.shape, None if reduction else [])
    if reduction:
        over.finish(out, over.mean(per_element) if reduction == 1 else over("sum", per_element))
    else:
        builder.store(out, per_element)


@rule("mse_loss")
def _mse(builder: Builder, out: View, x: View, target: View, reduction: int = 1) -> None:
    error = operand(x, out.dtype) - operand(target, out.dtype)
    _finish_loss(builder, out, x, target, error * error, reduction)


@rule("mse_loss_backward")
def _mse_backward(builder: Builder, out: View, grad: View, x: View, target: View, reduction: int) -> None:
    factor = 2 / max(x.size, 1) if reduction == 1 else 2
    builder.store(out, (operand(x, out.dtype) - load(target)) * factor * load(grad))


def _huber(name: str, divisor: Callable[[float], float]) -> None:
    """Huber's loss, over `divisor(delta)`."""

    @rule(name)
    def forward(builder: Builder, out: View, x: View, target: View, reduction: int = 1, delta: float = 1.0) -> None:
        if not delta:
            raise Unsupported
        error = abs(operand(x, out.dtype) - operand(target, out.dtype))
        loss = where(error < delta, 0.5 * error * error, delta * (error - 0.5 * delta))
        _finish_loss(builder, out, x, target, loss / divisor(delta), reduction)

    @rule(f"{name}_backward")
    def backward(builder: Builder, out: View, grad: View, x: View, target: View, reduction: int, delta: float) -> None:
        if not delta:
            raise Unsupported
        factor = 1 / divisor(delta) / (max(x.size, 1) if reduction == 1 else 1)
        builder.store(out, (operand(x, out.dtype) - load(target)).max(-delta).min(delta) * factor * load(grad))


_huber("huber_loss", lambda delta: 1)
_huber("smooth_l1_loss", lambda delta: delta)


@rule("binary_cross_entropy_with_logits")
def _logit_cross_entropy(
    builder: Builder,
    out: View,
    x: View,
    target: View,
    weight: View | None = None,
    positive_weight: View | None = None,
    reduction: int = 1,
) -> None:
    if weight or positive_weight:
        raise Unsupported
    logit = operand(x, out.dtype)
    _finish_loss(builder, out, x, target, (1 - operand(target, out.dtype)) * logit - log_sigmoid(logit), reduction)
