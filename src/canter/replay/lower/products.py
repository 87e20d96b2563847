"""Rules for matrix products. The choice of kernel follows from shapes and strides alone, never from timing."""

from __future__ import annotations

import dataclasses

import torch

from canter.replay.graph import Call, Product, View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, Unsupported, load

LARGEST_PRODUCT = 1 << 23
"""Multiply-adds above which the library's GEMM, on all of PyTorch's threads, repays the cost of calling it."""
LARGEST_BATCHED_PRODUCT = 1 << 17
THIN = 3
"""With no more rows or columns than this, a product is a set of dot products and gains nothing from tiles."""

_aten = torch.ops.aten
_WITH_OUT = {_aten.mm.default: _aten.mm.out, _aten.addmm.default: _aten.addmm.out, _aten.bmm.default: _aten.bmm.out}


def writing_in_place(call: Call) -> Call:
    """Has a large product write straight to its buffer."""
    out = call.results[0] if call.operator in _WITH_OUT else None
    if out is None:
        return call
    kwargs = call.kwargs | {"out": out}
    return dataclasses.replace(call, operator=_WITH_OUT[call.operator], kwargs=kwargs, results=[], mutated=[out])


def _dots(builder: Builder, left: View, right: View) -> Expr:
    """[..., rows, depth] times [..., depth, columns], as one reduction."""
    rank = len(left.shape)
    shape = (*left.shape[:-1], right.shape[-1], left.shape[-1])
    terms = load(left.unsqueeze(rank - 1)) * load(right.permute(*range(rank - 2), -1, -2).unsqueeze(rank - 2))
    result = View.allocate(shape[:-1], left.dtype)
    builder.reduce("sum", terms, shape, [rank], result.unsqueeze(rank))
    return load(result)


def _tiles(builder: Builder, left: View, right: View) -> Product:
    """Picks the operand that is read in vectors, and copies it first if neither lies that way in memory."""
    lanes = builder.target.lanes(left.dtype)
    (rows, depth), columns = left.shape, right.shape[1]
    by_rows, by_columns = left.strides[0] == 1 and rows >= lanes, right.strides[1] == 1 and columns >= lanes
    if by_rows and (not by_columns or (columns % lanes and not rows % lanes)):
        return Product(left, right, across_rows=True, padded=False)
    if by_columns:
        return Product(left, right, across_rows=False, padded=False)
    packed = View.allocate((depth, -(-columns // lanes) * lanes), right.dtype).narrow(1, 0, columns)
    builder.store(packed, load(right))
    return Product(left, packed, across_rows=False, padded=True)


@rule("addmm")
def _addmm(
    builder: Builder, out: View, bias: View | None, left: View, right: View, beta: Number = 1, alpha: Number = 1
) -> None:
    (rows, depth), columns = left.shape, right.shape[1]
    if not 0 < rows * depth * columns <= LARGEST_PRODUCT or not out.dtype.is_floating_point:
        raise Unsupported
    long_side_is_contiguous = right.strides[1] == 1 if columns > rows else left.strides[0] == 1
    product = None
    if depth <= 2:
        terms = [load(left.narrow(1, k, 1)) * load(right.narrow(0, k, 1)) for k in range(depth)]
        value = terms[0] + terms[1] if depth == 2 else terms[0]
    elif min(rows, columns) <= THIN and not (long_side_is_contiguous and max(rows, columns) > 16):
        value = _dots(builder, left, right)
    else:
        value, product = Expr("product", out.dtype), _tiles(builder, left, right)
    value = value * alpha
    builder.store(out, value + load(bias) * beta if bias and beta else value, product=product)


@rule("mm")
def _mm(builder: Builder, out: View, left: View, right: View) -> None:
    _addmm(builder, out, None, left, right)


@rule("mv")
def _mv(builder: Builder, out: View, matrix: View, vector: View) -> None:
    _addmm(builder, out.unsqueeze(1), None, matrix, vector.unsqueeze(1))


@rule("dot")
def _dot(builder: Builder, out: View, left: View, right: View) -> None:
    _mv(builder, out.unsqueeze(0), left.unsqueeze(0), right)


@rule("bmm")
def _bmm(builder: Builder, out: View, left: View, right: View) -> None:
    if left.size * right.shape[2] > LARGEST_BATCHED_PRODUCT:
        raise Unsupported
    builder.store(out, _dots(builder, left, right))
