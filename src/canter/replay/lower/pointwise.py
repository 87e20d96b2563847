"""Rules for operators that work on each element alone. The formulas follow PyTorch's, NaN included."""

from __future__ import annotations

import functools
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
            common = dtype(*args) if dtype else _working_dtype(out, args)
            operands = [operand(arg, common) if isinstance(arg, View | Number) else arg for arg in args]
            builder.store(out, function(*operands, **kwargs))

        return function

    return register


def _working_dtype(out: View, args: tuple[Any, ...]) -> torch.dtype:
    """The result's, unless an operator in place narrows what it has computed."""
    if out != args[0]:
        return out.dtype
    return functools.reduce(torch.promote_types, [_promoted(out, arg) for arg in args if isinstance(arg, View)])


def _promoted(left: View | Number, right: View | Number) -> torch.dtype:
    stand_ins: list[Any] = [
        torch.empty(x.shape[:1] and 0, dtype=x.dtype, device="cpu") if isinstance(x, View) else x for x in (left, right)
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
formula("log2")(lambda x: x.log() * (1 / math.log(2)))
formula("log10")(lambda x: x.log() * (1 / math.log(10)))
formula("ceil")(lambda x: -(-x).apply("floor"))
for _name in ("exp", "expm1", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "floor", "round"):
    formula(_name)(operator.methodcaller("apply", _name))


@formula("atanh")
def _atanh(x: Expr) -> Expr:
    size = abs(x)
    result = (2 * size / (1 - size)).apply("log1p") * 0.5
    return where(size > 1, math.nan, where(x < 0, -result, result))


@formula("nan_to_num")
def _nan_to_num(x: Expr, nan: Expr | None = None, high: Expr | None = None, low: Expr | None = None) -> Expr:
    if not x.dtype.is_floating_point:
        raise Unsupported
    largest = torch.finfo(x.dtype).max
    finite = where(x.eq(math.inf), high or largest, where(x.eq(-math.inf), low or -largest, x))
    return where(x.ne(x), nan or 0, finite)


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


# Comparisons and logic

for _name in ("lt", "le", "gt", "ge"):
    formula(*_both(_name), dtype=_promoted)(getattr(operator, _name))
formula(*_both("eq"), dtype=_promoted)(Expr.eq)
formula(*_both("ne"), dtype=_promoted)(Expr.ne)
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
