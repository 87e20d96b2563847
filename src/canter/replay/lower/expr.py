"""Scalar expressions, the language that lowering rules are written in."""

from __future__ import annotations

import math
from typing import Any

import torch

from canter.replay.graph import Buffer, View

Number = bool | int | float


class Unsupported(Exception):
    """A rule has no native form for these operands, so the operator stays a call into ATen."""


class Expr:
    """One element of a tensor, as a formula. Views inside it are broadcast when a loop is made of it."""

    __slots__ = ("args", "attr", "code", "dtype")

    def __init__(self, code: str, dtype: torch.dtype, args: tuple[Expr, ...] = (), attr: Any = None) -> None:
        self.code, self.dtype, self.args, self.attr = code, dtype, args, attr

    def like(self, other: Operand) -> Expr:
        return other.to(self.dtype) if isinstance(other, Expr) else const(other, self.dtype)

    def to(self, dtype: torch.dtype) -> Expr:
        if dtype == self.dtype:
            return self
        return self.ne(0) if dtype == torch.bool else Expr("cast", dtype, (self,))

    def is_const(self, value: Number) -> bool:
        return self.code == "const" and self.attr == value

    def _arithmetic(self, code: str, other: Operand) -> Expr:
        if self.dtype == torch.bool:
            raise Unsupported
        return Expr(code, self.dtype, (self, self.like(other)))

    def _compare(self, code: str, other: Operand) -> Expr:
        return Expr(code, torch.bool, (self, self.like(other)))

    def apply(self, code: str) -> Expr:
        """A function of one floating-point number."""
        if not self.dtype.is_floating_point or (code in ("sin", "cos") and self.dtype != torch.float32):
            raise Unsupported
        return Expr(code, self.dtype, (self,))

    def __add__(self, other: Operand) -> Expr:
        return self._arithmetic("add", other)

    def __sub__(self, other: Operand) -> Expr:
        return self._arithmetic("sub", other)

    def __mul__(self, other: Operand) -> Expr:
        other = self.like(other)
        if self.dtype == torch.bool:
            return self & other
        return self if other.is_const(1) else other if self.is_const(1) else self._arithmetic("mul", other)

    def __truediv__(self, other: Operand) -> Expr:
        if not self.dtype.is_floating_point:
            raise Unsupported
        return self._arithmetic("div", other)

    def __rsub__(self, other: Number) -> Expr:
        return self.like(other) - self

    def __rtruediv__(self, other: Number) -> Expr:
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Expr:
        return self.apply("neg") if self.dtype.is_floating_point else 0 - self

    def __abs__(self) -> Expr:
        return self.apply("abs") if self.dtype.is_floating_point else where(self < 0, -self, self)

    def __and__(self, other: Operand) -> Expr:
        return Expr("and", self.dtype, (self, self.like(other)))

    def __or__(self, other: Operand) -> Expr:
        return Expr("or", self.dtype, (self, self.like(other)))

    def __xor__(self, other: Operand) -> Expr:
        return Expr("xor", self.dtype, (self, self.like(other)))

    def __invert__(self) -> Expr:
        return self ^ (True if self.dtype == torch.bool else 255 if self.dtype == torch.uint8 else -1)

    def __lt__(self, other: Operand) -> Expr:
        return self._compare("lt", other)

    def __le__(self, other: Operand) -> Expr:
        return self._compare("le", other)

    def __gt__(self, other: Operand) -> Expr:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Expr:
        return self.like(other) <= self

    def eq(self, other: Operand) -> Expr:
        return self._compare("eq", other)

    def ne(self, other: Operand) -> Expr:
        return self._compare("ne", other)

    def max(self, other: Operand) -> Expr:
        """The larger of the two, or NaN if either is."""
        return Expr("max", self.dtype, (self, self.like(other)))

    def min(self, other: Operand) -> Expr:
        return Expr("min", self.dtype, (self, self.like(other)))

    def exp(self) -> Expr:
        return self.apply("exp")

    def log(self) -> Expr:
        return self.apply("log")

    def sqrt(self) -> Expr:
        return self.apply("sqrt")


Operand = Expr | Number


def const(value: Number, dtype: torch.dtype) -> Expr:
    if dtype == torch.bool:
        return Expr("const", dtype, attr=bool(value))
    if dtype.is_floating_point:
        return Expr("const", dtype, attr=float(value))
    limits = torch.iinfo(dtype)
    if not (math.isfinite(value) and limits.min <= value <= limits.max):  # PyTorch wraps some and refuses others
        raise Unsupported
    return Expr("const", dtype, attr=int(value))


def load(view: View, offset: Expr | None = None) -> Expr:
    """An element of `view`, moved along by `offset` elements. The offset must have been checked."""
    return Expr("load", view.dtype, () if offset is None else (offset,), view)


def iota(size: int, dims_after: int = 0) -> Expr:
    """The position along the dimension that has `dims_after` others after it."""
    counting = View(Buffer(0), torch.int64, 0, (size,) + (1,) * dims_after, (1,) + (0,) * dims_after)
    return Expr("iota", torch.int64, attr=counting)


def where(condition: Expr, if_true: Operand, if_false: Operand) -> Expr:
    typed = if_true if isinstance(if_true, Expr) else if_false
    assert isinstance(typed, Expr)
    return Expr("select", typed.dtype, (condition, typed.like(if_true), typed.like(if_false)))


def with_sign_of(size: Expr, other: Expr) -> Expr:
    """For floating-point numbers, whose zeros have a sign too."""
    if not size.dtype.is_floating_point:
        raise Unsupported
    return Expr("copysign", size.dtype, (size, size.like(other)))
