"""Rules for operators that work on each element alone. The formulas follow PyTorch's, NaN included."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from canter.replay.graph import View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, Unsupported, const, iota, load, where

Formula = TypeVar("Formula", bound=Callable[..., Expr])


def operand(value: View | Number, dtype: torch.dtype) -> Expr:
    return load(value).to(dtype) if isinstance(value, View) else const(value, dtype)


def formula(*names: str, dtype: Callable[..., torch.dtype] | None = None) -> Callable[[Formula], Formula]:
    """Registers a function of expressions. Its operands come in the result's dtype, or in `dtype(*operands)`."""

    def register(function: Formula) -> Formula:
        @rule(*names)
        def apply(builder: Builder, out: View, *args: Any, **kwargs: Any) -> None:
            common = dtype(*args) if dtype else out.dtype
            operands = [operand(arg, common) if isinstance(arg, View | Number | complex) else arg for arg in args]
            builder.store(out, function(*operands, **kwargs))

        return function

    return register


def _promoted(left: View | Number, right: View | Number) -> torch.dtype:
    stand_ins: list[Any] = [
        torch.empty(x.shape[:1] and 0, dtype=x.dtype) if isinstance(x, View) else x for x in (left, right)
    ]
    return torch.result_type(*stand_ins)


def _own(first: View, *rest: Any) -> torch.dtype:
    return first.dtype


def _both(name: str) -> tuple[str, str]:
    return f"{name}.Tensor", f"{name}.Scalar"


# Creating and copying


@rule("clone", "_to_copy", "lift_fresh_copy")
def _clone(builder: Builder, out: View, source: View, **options: Any) -> None:
    builder.store(out, load(source))


@rule("copy", "fill.Tensor", "fill.Scalar", "full", "full_like")
def _copy(builder: Builder, out: View, _: Any, source: View | Number, *args: Any, **options: Any) -> None:
    builder.store(out, operand(source, out.dtype))


def _filling(value: Callable[..., Number], *names: str) -> None:
    rule(*names)(lambda builder, out, *args, **options: builder.store(out, const(value(*args), out.dtype)))


_filling(lambda *_: 0, "zero", "zeros", "zeros_like", "new_zeros")
_filling(lambda *_: 1, "ones", "ones_like", "new_ones")
_filling(lambda value: value, "scalar_tensor")
_filling(lambda like, size, value: value, "new_full")


@rule("arange", "arange.start", "arange.start_step")
def _arange(builder: Builder, out: View, *bounds: Number, **options: Any) -> None:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    wide = torch.float64 if out.dtype.is_floating_point else torch.int64
    builder.store(out, iota(out.shape[0]).to(wide) * step + start)


# Arithmetic

formula(*_both("add"))(lambda x, y, alpha=1: x + y * alpha)
formula(*_both("sub"))(lambda x, y, alpha=1: x - y * alpha)
formula(*_both("rsub"))(lambda x, y, alpha=1: y - x * alpha)
formula(*_both("mul"))(operator.mul)
formula(*_both("div"))(operator.truediv)
formula("neg")(operator.neg)
formula("abs")(abs)
formula("reciprocal")(lambda x: 1 / x)
formula("rsqrt")(lambda x: 1 / x.sqrt())
formula("addcmul")(lambda x, y, z, value=1: x + y * value * z)
formula("addcdiv")(lambda x, y, z, value=1: x + y * value / z)
formula("maximum")(Expr.max)
formula("minimum")(Expr.min)
formula("clamp_min", "clamp_min.Tensor")(Expr.max)
formula("clamp_max", "clamp_max.Tensor")(Expr.min)
formula("sign", "sgn")(lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype))
formula("ceil")(lambda x: -(-x).apply("floor"))
for _name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "floor", "round"):
    formula(_name)(operator.methodcaller("apply", _name))


@formula("clamp", "clamp.Tensor")
def _clamp(x: Expr, low: Expr | None = None, high: Expr | None = None) -> Expr:
    x = x if low is None else x.max(low)
    return x if high is None else x.min(high)


@formula(*_both("lerp"))
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    near_start = abs(weight) < 0.5  # measuring from the nearer end makes both ends exact
    return where(near_start, start, end) + where(near_start, weight, weight - 1) * (end - start)


@formula("pow.Tensor_Scalar", "pow.Scalar")
def _power(x: Expr, exponent: Expr) -> Expr:
    powers: dict[float, Callable[[], Expr]] = {
        0: lambda: x.like(1),
        1: lambda: x,
        2: lambda: x * x,
        3: lambda: x * x * x,
        0.5: x.sqrt,
        -0.5: lambda: 1 / x.sqrt(),
        -1: lambda: 1 / x,
        -2: lambda: 1 / (x * x),
    }
    if exponent.code != "const" or exponent.attr not in powers:
        raise Unsupported
    return powers[exponent.attr]()


@formula(*_both("remainder"))
def _remainder(x: Expr, divisor: Expr) -> Expr:
    """Only by 1, which is how `torch.distributions` asks whether a number is whole."""
    if not divisor.is_const(1):
        raise Unsupported
    return x - x.apply("floor") if x.dtype.is_floating_point else x.like(0)


# Comparisons and logic

for _name, _test in dict(
    eq=Expr.eq, ne=Expr.ne, lt=operator.lt, le=operator.le, gt=operator.gt, ge=operator.ge
).items():
    formula(*_both(_name), dtype=_promoted)(_test)  # type: ignore[type-var]
for _name, _logic in {"and": operator.and_, "or": operator.or_, "xor": operator.xor}.items():
    formula(*_both(f"bitwise_{_name}"))(_logic)
    formula(f"logical_{_name}", dtype=lambda *_: torch.bool)(_logic)
formula("bitwise_not")(operator.invert)
formula("logical_not", dtype=lambda _: torch.bool)(operator.invert)
formula("isnan", dtype=_own)(lambda x: x.ne(x))
formula("isinf", dtype=_own)(lambda x: abs(x).eq(math.inf))


@rule("where.self")
def _where(builder: Builder, out: View, condition: View, if_true: View | Number, if_false: View | Number) -> None:
    builder.store(out, where(operand(condition, torch.bool), operand(if_true, out.dtype), operand(if_false, out.dtype)))


@rule(*_both("masked_fill"))
def _masked_fill(builder: Builder, out: View, source: View, mask: View, value: View | Number) -> None:
    _where(builder, out, mask, value, source)


# Activations and their gradients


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
    return grad * where(x <= 0, input_scale * curve, scale)


@formula("softplus")
def _softplus(x: Expr, beta: Expr | Number = 1, threshold: Expr | Number = 20) -> Expr:
    return where(x * beta > threshold, x, (x * beta).exp().apply("log1p") / beta)


@formula("softplus_backward")
def _softplus_backward(grad: Expr, x: Expr, beta: Expr, threshold: Expr) -> Expr:
    return where(x * beta > threshold, grad, grad * sigmoid(x * beta))
