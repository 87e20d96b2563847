"""Rules for remainders and rounded quotients: exact for float32, and for integers by a positive constant."""

from __future__ import annotations

import math

import torch

from canter.replay.lower.expr import Expr, Unsupported, where, with_sign_of
from canter.replay.lower.pointwise import formula

_BITS_AT_ONCE = 28
"""Of a quotient. So many, with the 24 of a float32, are exact in float64."""
_FLOAT32_EXPONENTS = (-126, 128)


@formula("trunc")
def _towards_zero(x: Expr) -> Expr:
    return with_sign_of(abs(x).apply("floor"), x)


def _whole_numbers(code: str, x: Expr, divisor: Expr) -> Expr:
    """Any other divisor could be 0, or overflow the quotient, and the processor traps on both."""
    if x.dtype == torch.bool or divisor.code != "const" or divisor.attr <= 0:
        raise Unsupported
    wide = x.to(torch.int64)
    return Expr(code, wide.dtype, (wide, wide.like(divisor.attr))).to(x.dtype)


@formula("fmod.Tensor", "fmod.Scalar")
def _fmod(x: Expr, divisor: Expr) -> Expr:
    """Long division, with as many steps as the largest quotient needs."""
    if not x.dtype.is_floating_point:
        return _whole_numbers("srem", x, divisor)
    if x.dtype != torch.float32:
        raise Unsupported
    lowest, highest = _FLOAT32_EXPONENTS
    if divisor.code == "const" and divisor.attr:
        lowest = min(max(lowest, math.frexp(divisor.attr)[1] - 1), highest - 1)
    rest, unit = abs(x).to(torch.float64), abs(divisor).to(torch.float64).min(2.0**highest)
    for bits in reversed(range(0, highest - lowest, _BITS_AT_ONCE)):
        multiple = unit * 2.0**bits
        rest = rest - (rest / multiple).apply("floor") * multiple
    return with_sign_of(rest.to(x.dtype), x)


def _has_other_sign(rest: Expr, divisor: Expr) -> Expr:
    return rest.ne(0) & ((rest < 0) ^ (divisor < 0))


@formula("remainder.Tensor", "remainder.Scalar")
def _remainder(x: Expr, divisor: Expr) -> Expr:
    if divisor.is_const(1):  # as `torch.distributions` asks whether a number is whole
        return x - x.apply("floor") if x.dtype.is_floating_point else x.like(0)
    rest = _fmod(x, divisor)
    return where(_has_other_sign(rest, divisor), rest + divisor, rest)


@formula("floor_divide")
def _floor_divide(x: Expr, divisor: Expr) -> Expr:
    """The quotient that goes with the remainder, which is not always the floor of the rounded quotient."""
    rest = _fmod(x, divisor)
    is_over = _has_other_sign(rest, divisor).to(x.dtype)
    if not x.dtype.is_floating_point:
        return _whole_numbers("sdiv", x, divisor) - is_over
    nearly_whole = (x - rest) / divisor - is_over
    below = nearly_whole.apply("floor")
    quotient = x / divisor
    return where(divisor.eq(0), quotient, with_sign_of(where(nearly_whole - below > 0.5, below + 1, below), quotient))


@formula("div.Tensor_mode", "div.Scalar_mode")
def _divide(x: Expr, divisor: Expr, rounding_mode: str | None) -> Expr:
    if rounding_mode is None:
        return x / divisor
    if rounding_mode == "floor":
        return _floor_divide(x, divisor)
    return _towards_zero(x / divisor) if x.dtype.is_floating_point else _whole_numbers("sdiv", x, divisor)
