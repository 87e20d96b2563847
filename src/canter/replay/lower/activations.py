"""Rules for activation functions and their gradients. The formulas follow PyTorch's, NaN included."""

from __future__ import annotations

import math

from canter.replay.graph import View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, load, where
from canter.replay.lower.pointwise import formula

_GELU_CUBIC = 0.044715
"""From the tanh approximation of Hendrycks and Gimpel (2016)."""


@formula("sigmoid")
def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + (-x).exp())


formula("relu")(lambda x: x.max(0))
formula("threshold_backward")(lambda grad, x, threshold: where(x <= threshold, 0, grad))
formula("tanh_backward")(lambda grad, y: grad * (1 - y * y))
formula("sigmoid_backward")(lambda grad, y: grad * (1 - y) * y)
formula("hardtanh")(lambda x, low=-1, high=1: x.max(low).min(high))
formula("leaky_relu")(lambda x, slope=0.01: where(x > 0, x, x * slope))
formula("leaky_relu_backward")(lambda grad, x, slope, is_result: where(x > 0, grad, grad * slope))
formula("silu")(lambda x: x * sigmoid(x))


@formula("silu_backward")
def _silu_backward(grad: Expr, x: Expr) -> Expr:
    gate = sigmoid(x)
    return grad * gate * (1 + x * (1 - gate))


@formula("elu")
def _elu(x: Expr, alpha: Expr | Number = 1, scale: Expr | Number = 1, input_scale: Expr | Number = 1) -> Expr:
    return where(x > 0, x, (x * input_scale).apply("expm1") * alpha) * scale


@formula("elu_backward")
def _elu_backward(grad: Expr, alpha: Expr, scale: Expr, input_scale: Expr, is_result: Expr, x: Expr) -> Expr:
    curve = x + alpha * scale if is_result.attr else alpha * scale * (x * input_scale).exp()
    return grad * where(x > 0, scale, input_scale * curve)


@formula("softplus")
def _softplus(x: Expr, beta: Expr | Number = 1, threshold: Expr | Number = 20) -> Expr:
    return where(x * beta > threshold, x, (x * beta).exp().apply("log1p") / beta)


@formula("softplus_backward")
def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))


formula("celu")(lambda x, alpha=1: _elu(x, alpha, 1, 1 / x.like(alpha)))
formula("threshold")(lambda x, threshold, value: where(x <= threshold, value, x))
formula("hardtanh_backward")(lambda grad, x, low, high: where((x <= low) | (x >= high), 0, grad))
formula("hardsigmoid")(lambda x: (x + 3).max(0).min(6) / 6)
formula("hardsigmoid_backward")(lambda grad, x: where(abs(x) < 3, grad / 6, 0))
formula("hardswish")(lambda x: x * (x + 3).max(0).min(6) / 6)
formula("hardswish_backward")(lambda grad, x: where(x <= -3, 0, where(x >= 3, grad, grad * (x / 3 + 0.5))))
formula("hardshrink")(lambda x, width=0.5: where(abs(x) <= width, 0, x))
formula("softshrink")(lambda x, width=0.5: where(abs(x) <= width, 0, where(x > 0, x - width, x + width)))
formula("hardshrink_backward", "softshrink_backward")(lambda grad, x, width: where(abs(x) <= width, 0, grad))
formula("_prelu_kernel")(lambda x, slope: where(x > 0, x, x * slope))


@rule("_prelu_kernel_backward")
def _prelu_backward(builder: Builder, x_grad: View, slope_grad: View, grad: View, x: View, slope: View) -> None:
    builder.store(x_grad, where(load(x) > 0, load(grad), load(grad) * load(slope)))
    builder.store(slope_grad, where(load(x) > 0, 0, load(grad) * load(x)))


def _mish_gate(x: Expr) -> Expr:
    return x.exp().apply("log1p").apply("tanh")


formula("mish")(lambda x: x * _mish_gate(x))


@formula("mish_backward")
def _mish_backward(grad: Expr, x: Expr) -> Expr:
    gate = _mish_gate(x)
    return grad * (gate + x * sigmoid(x) * (1 - gate * gate))


def _gelu_curve(x: Expr, approximate: str) -> Expr:
    """Twice the normal distribution function, less 1."""
    if approximate == "tanh":
        return ((x + x * x * x * _GELU_CUBIC) * math.sqrt(2 / math.pi)).apply("tanh")
    return (x * math.sqrt(0.5)).apply("erf")


formula("gelu")(lambda x, approximate="none": x * 0.5 * (1 + _gelu_curve(x, approximate)))


@formula("gelu_backward")
def _gelu_backward(grad: Expr, x: Expr, approximate: str = "none") -> Expr:
    curve = _gelu_curve(x, approximate)
    slope = (1 - curve * curve) * (1 + x * x * (3 * _GELU_CUBIC)) if approximate == "tanh" else (x * x * -0.5).exp()
    return grad * (0.5 * (1 + curve) + x * slope * (1 / math.sqrt(2 * math.pi)))


def log_sigmoid(x: Expr) -> Expr:
    return x.min(0) - (-abs(x)).exp().apply("log1p")


@rule("log_sigmoid_forward")
def _log_sigmoid(builder: Builder, out: View, saved: View, x: View) -> None:
    builder.store(saved, (-abs(load(x))).exp())
    builder.store(out, log_sigmoid(load(x)))


formula("log_sigmoid_backward")(lambda grad, x, saved: grad * where(x < 0, 1, saved) / (1 + saved))
