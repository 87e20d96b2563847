"""Rules for matrix products. The choice of kernel follows from shapes and strides alone, never from timing."""

from __future__ import annotations

import dataclasses

import torch

from canter.replay.graph import NEAR_BYTES, Call, DotProduct, Product, View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, Unsupported, load

LARGEST_PRODUCT = 1 << 32
"""Multiply-adds, a tenth of a second on one core, above which the library's GEMM takes over."""
SMALL_PRODUCT = 1 << 20
CROWDED_STRIDE = 2048
"""Bytes. Numbers that lie a multiple of this apart compete for a few sets of each cache."""
SMALLEST_SPREAD = 128
LARGEST_BATCHED_PRODUCT = 1 << 17
SCATTER_CYCLES = 4
"""For each element of a result whose vectors run down its columns."""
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


def _cycles(left: View, right: View, lanes: int) -> float:
    """Roughly, with vectors along the rows of `right`: two multiply-adds a cycle, and two numbers transposed."""
    (rows, depth), columns = left.shape, right.shape[1]
    return (rows * -(-columns // lanes) + (right.strides[1] != 1) * columns) * depth / 2


def _runs_along_depth(left: View, right: View, lanes: int) -> bool:
    """Whether adding up the lanes of each sum takes fewer cycles than transposing an operand and padding its rows."""
    (rows, depth), columns = left.shape, right.shape[1]
    (few, many), near = sorted((rows, columns)), NEAR_BYTES // (depth * left.dtype.itemsize)
    if (left.strides[1], right.strides[0]) != (1, 1) or depth < lanes:
        return False
    if few == 1:  # each number is used once, and a distant operand comes soonest in the order that it lies in
        return 4 <= many <= near
    if few >= 2 * lanes or few > max(near, lanes // 2):
        return False
    dots = rows * columns * (-(-depth // lanes) / 2 + 1.5)
    by_rows = (rows * -(-columns // lanes) / 2 + columns / 5) * depth
    by_columns = (columns * -(-rows // lanes) / 2 + rows / 5) * depth + SCATTER_CYCLES * rows * columns
    return few <= THIN or dots < min(by_rows, by_columns)


def _runs_across_rows(left: View, right: View, lanes: int) -> bool:
    """Whether vectors should run down the columns of the result, which then has to be stored number by number."""
    rows, columns = left.shape[0], right.shape[1]
    if rows * right.size > SMALL_PRODUCT or right.size * right.dtype.itemsize > NEAR_BYTES:
        across = _cycles(right.permute(1, 0), left.permute(1, 0), lanes) + SCATTER_CYCLES * rows * columns
        return across < _cycles(left, right, lanes)
    by_rows, by_columns = left.strides[0] == 1 and rows >= lanes, right.strides[1] == 1 and columns >= lanes
    return by_rows and (not by_columns or bool(columns % lanes and not rows % lanes))


def _in_vectors(builder: Builder, operand: View) -> tuple[View, bool]:
    """The operand, or a padded copy with contiguous rows. A wide and large one is left for the kernel to copy."""
    lanes, (depth, columns) = builder.target.lanes(operand.dtype), operand.shape
    is_large = columns > 4 * lanes and operand.size * operand.dtype.itemsize > NEAR_BYTES
    if is_large or (operand.strides[1] == 1 and columns >= lanes):
        return operand, False
    packed = View.allocate((depth, -(-columns // lanes) * lanes), operand.dtype).narrow(1, 0, columns)
    builder.store(packed, load(operand))
    return packed, True


def _spread_out(builder: Builder, left: View, columns: int) -> View:
    """`left`, or a copy whose columns are a cache line further apart. A wide layer's weight gradient needs that."""
    (rows, depth), itemsize = left.shape, left.dtype.itemsize
    is_crowded = left.strides[0] == 1 and left.strides[1] > 0 and left.strides[1] * itemsize % CROWDED_STRIDE == 0
    if not is_crowded or min(depth, columns) < SMALLEST_SPREAD:
        return left
    copy = View.allocate((depth, rows + 64 // itemsize), left.dtype).narrow(1, 0, rows).permute(1, 0)
    builder.store(copy, load(left))
    return copy


def _tiles(builder: Builder, left: View, right: View) -> Product:
    if _runs_across_rows(left, right, builder.target.lanes(left.dtype)):
        transposed, padded = _in_vectors(builder, left.permute(1, 0))
        return Product(transposed.permute(1, 0), right, across_rows=True, padded=padded)
    right, padded = _in_vectors(builder, right)
    return Product(_spread_out(builder, left, right.shape[1]), right, across_rows=False, padded=padded)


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
    elif _runs_along_depth(left, right, builder.target.lanes(left.dtype)):
        result = View.allocate((rows, columns), out.dtype)
        builder.store(result, Expr("product", out.dtype), product=DotProduct(left, right, False, False))
        value = load(result)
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
