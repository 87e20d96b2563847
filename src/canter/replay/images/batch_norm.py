"""Rules for the batch normalisation of images. ATen's would allocate each result, and add up float32 sums in a row."""

from __future__ import annotations

from typing import Any

from canter.replay.graph import View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Unsupported, load
from canter.replay.lower.reductions import Reducer


def _over_pixels(builder: Builder, x: View, *others: View | None) -> Reducer:
    if len(x.shape) != 4 or any(view and view.dtype != x.dtype for view in others):
        raise Unsupported
    return Reducer(builder, x.shape, [0, 2, 3])


def _by_channel(view: Any) -> Expr:
    return load(view.unsqueeze(1).unsqueeze(2).unsqueeze(0))


def _inverse_spread(builder: Builder, variance: Any, eps: float) -> Expr:
    return builder.temporary((1, *variance.shape, 1, 1), 1 / (_by_channel(variance) + eps).sqrt())


@rule("native_batch_norm")
def _batch_norm(
    builder: Builder,
    out: View,
    saved_mean: View,
    saved_scale: View,
    x: View,
    weight: View | None,
    bias: View | None,
    running_mean: View | None,
    running_variance: View | None,
    training: bool,
    momentum: float,
    eps: float,
) -> None:
    over = _over_pixels(builder, x, weight, bias, running_mean, running_variance)
    if training:
        over.finish(saved_mean, over.mean(load(x)))
        mean, scale = _by_channel(saved_mean), _by_channel(saved_scale)
        centred = load(x) - mean
        squares = over("sum", centred * centred)
        over.finish(saved_scale, 1 / (squares / over.count + eps).sqrt())
        for running, value in [(running_mean, mean), (running_variance, squares / (over.count - 1))]:
            if running:
                over.finish(running, _by_channel(running) * (1 - momentum) + value * momentum)
    else:
        centred, scale = load(x) - _by_channel(running_mean), _inverse_spread(builder, running_variance, eps)
    value = centred * (scale * _by_channel(weight) if weight else scale)
    builder.store(out, value + _by_channel(bias) if bias else value)


@rule("native_batch_norm_backward")
def _batch_norm_backward(
    builder: Builder,
    of_x: View | None,
    of_weight: View | None,
    of_bias: View | None,
    grad: View,
    x: View,
    weight: View | None,
    running_mean: View | None,
    running_variance: View | None,
    saved_mean: View | None,
    saved_scale: View | None,
    training: bool,
    eps: float,
    wanted: list[bool],
) -> None:
    over = _over_pixels(builder, x, grad, weight, running_mean, running_variance)
    scale = _by_channel(saved_scale) if training else _inverse_spread(builder, running_variance, eps)
    standard = (load(x) - _by_channel(saved_mean if training else running_mean)) * scale
    per_channel = (1, x.shape[1], 1, 1)
    total, along = (builder.temporary(per_channel, over("sum", term)) for term in (load(grad), load(grad) * standard))
    if of_weight:
        over.finish(of_weight, along)
    if of_bias:
        over.finish(of_bias, total)
    if of_x:
        projected = load(grad) - (total + standard * along) * (1 / over.count) if training else load(grad)
        builder.store(of_x, projected * (scale * _by_channel(weight) if weight else scale))
