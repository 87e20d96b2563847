"""Elementary functions without branches or library calls, accurate to a few units in the last place.

Each is a range reduction followed by a truncated series, with as many terms as the precision needs.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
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
    erf_terms: int
    erfc_degree: int
    erf_limit: float


_FORMATS = {
    torch.float32: _Format(torch.int32, 23, 127, 7, 5, 10.0, 10, 6, 4.0),
    torch.float64: _Format(torch.int64, 52, 1023, 13, 11, 20.0, 18, 15, 6.0),
}
_LN2_HIGH = 355 / 512
"""Few enough bits that its product with any exponent is exact."""
_LN2_LOW = -2.1219444005469058276787854182343192e-4
_TANH_SERIES = (-0.333312727, 0.131106604)
"""(tanh r - r) / r**3 in powers of r**2, fitted for the least relative error of tanh r up to ln(2) / 4."""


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


def _float32_tanh(magnitude: Value) -> Value:
    """With x = k ln(2) / 2 + r, the addition theorem needs only 2**k and tanh r, and that has a short series."""
    code, form = magnitude.code, _FORMATS[torch.float32]
    magic = 1.5 * 2**form.mantissa_bits + form.bias  # adding this leaves the biased exponent in the low bits
    shifted = code.fma(magnitude, 2 / math.log(2), magic)
    rest = code.fma(shifted - magic, -math.log(2) / 2, magnitude)
    square = rest * rest
    small = code.fma(rest * square, _polynomial(square, _TANH_SERIES), rest)
    bits = code.binary("shl", code.convert("bitcast", shifted, form.integer), form.mantissa_bits)
    power = code.convert("bitcast", bits, torch.float32)
    return code.fma(power + 1, small, power - 1) / code.fma(power - 1, small, power + 1)


def tanh(x: Value) -> Value:
    code = x.code
    magnitude = code.extreme("min", code.intrinsic("fabs", x), _FORMATS[x.dtype].tanh_limit)
    if x.dtype == torch.float32:
        return code.intrinsic("copysign", _float32_tanh(magnitude), x)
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
    if code.can_round:
        return code.intrinsic("roundeven", x)
    magnitude, integral = code.intrinsic("fabs", x), 2.0 ** _FORMATS[x.dtype].mantissa_bits
    return code.select(magnitude < integral, code.intrinsic("copysign", magnitude + integral - integral, x), x)


def floor(x: Value) -> Value:
    if x.code.can_round:
        return x.code.intrinsic("floor", x)
    nearest = round_to_even(x)
    return x.code.select(nearest > x, nearest - 1, nearest)


@functools.cache
def _scaled_erfc(form: _Format) -> tuple[list[float], float, float]:
    """exp(x**2) * erfc(x) from 1 to the limit, as a polynomial in `shift + scale / (x + 2)`, from -1 to 1."""
    scale = 2 / (1 / 3 - 1 / (form.erf_limit + 2))
    shift = 1 - scale / 3

    # Chebyshev's nodes, moved to where their squares are exact.
    nodes = scale / (np.cos(np.linspace(0, math.pi, form.erfc_degree + 1)) - shift) - 2
    xs = np.round(nodes * 2**20) / 2**20
    powers = np.vander(shift + scale / (xs + 2), increasing=True)
    return np.linalg.solve(powers, [math.exp(x * x) * math.erfc(x) for x in xs]).tolist(), shift, scale


def erf(x: Value) -> Value:
    code, form = x.code, _FORMATS[x.dtype]
    magnitude = code.extreme("min", code.intrinsic("fabs", x), form.erf_limit)
    square = magnitude * magnitude
    series = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(form.erf_terms)]
    coefficients, shift, scale = _scaled_erfc(form)
    tail = _polynomial(code.binary("div", scale, magnitude + 2) + shift, coefficients) * exp(square * -1)
    result = code.select(magnitude < 1, magnitude * _polynomial(square, series), code.binary("sub", 1, tail))
    return code.intrinsic("copysign", result, x)


@functools.cache
def _turns_per_radian() -> list[float]:
    """1 / (2 pi) in pieces of 29 bits, whose products with a float32 are exact in float64."""
    one, bits = 1 << 256, 29

    def arctan_of_inverse(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(60))

    digits = one * one // (32 * arctan_of_inverse(5) - 8 * arctan_of_inverse(239))  # Machin's formula
    return [((digits << bits * piece) // one % (1 << bits)) / (1 << bits * piece) for piece in range(1, 8)]


def _sine(x: Value, turns_ahead: float) -> Value:
    """Only for float32. Whole turns are dropped from each exact product, so that no angle is too large."""
    code, wide = x.code, x.code.cast(x, torch.float64)
    turns = code.const(turns_ahead, torch.float64)
    for piece in _turns_per_radian():
        turns = turns + (wide * piece - round_to_even(wide * piece))
    turns = turns - round_to_even(turns)
    mirrored = code.intrinsic("copysign", 0.5, turns) - turns
    angle = code.select(code.intrinsic("fabs", turns) > 0.25, mirrored, turns) * math.tau
    series = [(-1) ** n / math.factorial(2 * n + 1) for n in range(7)]
    return code.cast(angle * _polynomial(angle * angle, series), x.dtype)


FUNCTIONS: dict[str, Callable[..., Value]] = {
    "exp": exp,
    "expm1": expm1,
    "tanh": tanh,
    "erf": erf,
    "sin": lambda x: _sine(x, 0),
    "cos": lambda x: _sine(x, 0.25),
    "log": log,
    "log1p": log1p,
    "round": round_to_even,
    "floor": floor,
    "sqrt": lambda x: x.code.intrinsic("sqrt", x),
    "copysign": lambda size, sign: size.code.intrinsic("copysign", size, sign),
    "abs": lambda x: x.code.intrinsic("fabs", x),
    "neg": lambda x: x.code.emit(f"fneg {x}", x.dtype, x.lanes),
}
COSTS = {
    "exp": 18,
    "expm1": 30,
    "tanh": 22,
    "log": 24,
    "log1p": 30,
    "sqrt": 4,
    "div": 4,
    "erf": 45,
    "sin": 90,
    "cos": 90,
}
"""Roughly, in instructions. Any other operation counts as 1."""
