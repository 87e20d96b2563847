"""Rules for the trigonometry that simulations need beside sine and cosine. Only for float32, computed in float64."""

from __future__ import annotations

import math

import torch

from canter.replay.lower.expr import Expr, Unsupported, where, with_sign_of
from canter.replay.lower.pointwise import formula

_ARCTANGENT_TERMS = 10
"""Enough for 1e-9 up to tan(pi / 8)."""


def _wide(x: Expr) -> Expr:
    if x.dtype != torch.float32:
        raise Unsupported
    return x.to(torch.float64)


def _angle(y: Expr, x: Expr) -> Expr:
    """Found in the first eighth of the circle, and mirrored from there."""
    short, long = abs(y).min(abs(x)), abs(y).max(abs(x))
    slope = where(long.eq(0), 0, where(short.eq(long), 1, short / long))
    is_steep = slope > math.tan(math.pi / 8)
    small = where(is_steep, (slope - 1) / (slope + 1), slope)
    square, series = small * small, small.like(0)
    for n in reversed(range(_ARCTANGENT_TERMS)):
        series = 1 / (2 * n + 1) - series * square
    angle = small * series + where(is_steep, math.pi / 4, small.like(0))
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    return with_sign_of(where(with_sign_of(x.like(1), x) < 0, math.pi - angle, angle), y)


def _other_side(x: Expr) -> Expr:
    return (1 - x * x).sqrt()


formula("tan")(lambda x: x.apply("sin") / x.apply("cos"))
formula("atan2")(lambda y, x: _angle(_wide(y), _wide(x)).to(x.dtype))
formula("atan")(lambda x: _angle(_wide(x), _wide(x.like(1))).to(x.dtype))
formula("asin")(lambda x: _angle(_wide(x), _other_side(_wide(x))).to(x.dtype))
formula("acos")(lambda x: _angle(_other_side(_wide(x)), _wide(x)).to(x.dtype))


@formula("hypot")
def _hypot(x: Expr, y: Expr) -> Expr:
    across, up = _wide(x), _wide(y)
    is_infinite = abs(x).eq(math.inf) | abs(y).eq(math.inf)  # even beside NaN
    return where(is_infinite, math.inf, (across * across + up * up).sqrt().to(x.dtype))
