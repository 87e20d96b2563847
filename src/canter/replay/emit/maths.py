"""Elementary functions without branches or library calls, accurate to a few units in the last place.

Each is a range reduction followed by a truncated series, with as many terms as the precision needs.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from canter.replay.emit.ir import Value


class _Format(NamedTuple):
    integer: torch.dtype
    mantissa_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    tanh_limit: float
    """Past this, tanh rounds to 1."""


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127, 7, 5, 10.0),
    torch.float64: _Format(torch.int64, 52, 1023, 13, 11, 20.0),
}
_LN2_HIGH = 355 / 512
"""Few enough bits that its product with any exponent is exact."""
_LN2_LOW = -2.1219444005469058276787854182343192e-4


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = x.code.const(coefficients[-1], x.dtype)
    for coefficient in coefficients[-2::-1]:
        total = x.code.fma(total, x, coefficient)
    return total


def _clamp(x: Value, low: float, high: float) -> Value:
    return x.code.extreme("min", x.code.extreme("max", x, low), high)


def _split(x: Value) -> tuple[Value, Value]:
    """(k, m) with exp(x) = 2**k * (1 + m), where k is an integer."""
    code, form = x.code, _FORMATS[x.dtype]
    magic = 1.5 * 2**form.mantissa_bits  # adding this rounds to a whole number and leaves it in the low bits
    shifted = code.fma(x, 1 / math.log(2), magic)
    whole = shifted - magic
    rest = code.fma(whole, -_LN2_LOW, code.fma(whole, -_LN2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, form.exp_terms + 1)])
    magic_bits = ((form.bias + form.mantissa_bits) << form.mantissa_bits) + (1 << (form.mantissa_bits - 1))
    return code.convert("bitcast", shifted, form.integer) - magic_bits, code.fma(series, rest * rest, rest)


def _power_of_two(exponent: Value, dtype: torch.dtype) -> Value:
    code, form = exponent.code, _FORMATS[dtype]
    return code.convert("bitcast", code.binary("shl", exponent + form.bias, form.mantissa_bits), dtype)


def exp(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    limit = (form.bias + form.mantissa_bits + 3) * math.log(2)
    exponent, rest = _split(_clamp(x, -limit, limit))
    half = x.code.binary("ashr", exponent, 1)  # two factors, so that overflow and underflow come out right
    return (rest + 1) * _power_of_two(half, x.dtype) * _power_of_two(exponent - half, x.dtype)


def _moderate_expm1(x: Value) -> Value:
    exponent, rest = _split(x)
    scale = _power_of_two(exponent, x.dtype)
    return x.code.fma(scale, rest, scale - 1)


def expm1(x: Value) -> Value:
    return x.code.select(x.code.intrinsic("fabs", x) < 10, _moderate_expm1(x), exp(x) - 1)


def tanh(x: Value) -> Value:
    code = x.code
    magnitude = code.extreme("min", code.intrinsic("fabs", x), _FORMATS[x.dtype].tanh_limit)
    grown = _moderate_expm1(magnitude + magnitude)
    return code.intrinsic("copysign", grown / (grown + 2), x)


def log(x: Value) -> Value:
    code, form = x.code, _FORMATS[x.dtype]
    # x = 2**k * m with m between sqrt(1/2) and sqrt(2); then log m = 2 atanh((m - 1) / (m + 1)).
    root_half = ((form.bias - 1) << form.mantissa_bits) + round((math.sqrt(2) - 1) * 2**form.mantissa_bits)
    bits = code.convert("bitcast", x, form.integer)
    exponent = code.binary("ashr", bits - root_half, form.mantissa_bits)
    mantissa = code.convert("bitcast", bits - code.binary("shl", exponent, form.mantissa_bits), x.dtype)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = ratio * _polynomial(ratio * ratio, [2 / (2 * n + 1) for n in range(form.log_terms)])
    whole = code.cast(code.cast(exponent, torch.int32), x.dtype)
    result = code.select(x < math.inf, code.fma(whole, _LN2_HIGH, code.fma(whole, _LN2_LOW, series)), x)
    return code.select(code.compare("eq", x, 0), -math.inf, code.select(x < 0, math.nan, result))


def log1p(x: Value) -> Value:
    code = x.code
    rounded = x + 1
    result = code.select(x < math.inf, log(rounded) * (x / (rounded - 1)), x)  # the quotient undoes the rounding
    return code.select(code.compare("eq", rounded, 1), x, result)


def round_to_even(x: Value) -> Value:
    code = x.code
    magnitude, integral = code.intrinsic("fabs", x), 2.0 ** _FORMATS[x.dtype].mantissa_bits
    return code.select(magnitude < integral, code.intrinsic("copysign", magnitude + integral - integral, x), x)


def floor(x: Value) -> Value:
    nearest = round_to_even(x)
    return x.code.select(nearest > x, nearest - 1, nearest)


FUNCTIONS: dict[str, Callable[[Value], Value]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "log": log,
    "log1p": log1p,
    "round": round_to_even,
    "floor": floor,
    "sqrt": lambda x: x.code.intrinsic("sqrt", x),
    "abs": lambda x: x.code.intrinsic("fabs", x),
    "neg": lambda x: x.code.emit(f"fneg {x}", x.dtype, x.lanes),
}
COSTS = {"exp": 18, "expm1": 30, "tanh": 22, "log": 24, "log1p": 30, "sqrt": 4, "div": 4}
"""Roughly, in instructions. Any other operation counts as 1."""
