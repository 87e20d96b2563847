"""Rules for operators that move elements about. Every index is checked before it is used."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from canter.replay.graph import Failure, View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Number, Unsupported, const, iota, load, where
from canter.replay.lower.pointwise import operand

LONGEST_SORT = 256
"""Counting takes time in the square of the length, and beyond this ATen is the faster."""


def _checked(builder: Builder, index: View, size: int, error: type[Exception], wrap: bool = False) -> Expr:
    """The index, and a check that it is in range. It is made safe as well, so no ordering of the two can matter."""
    if size == 0 or index.dtype not in (torch.int32, torch.int64):
        raise Unsupported
    value = load(index).to(torch.int64)
    if wrap:
        value = where(value < 0, value + size, value)
    valid = (value >= 0) & (value < size)
    builder.check(
        valid, index.shape, Failure(error, f"index out of range: out of bounds for a dimension of size {size}")
    )
    return where(valid, value, 0)


def _padded(view: View, before: int, after: int) -> View:
    for _ in range(after):
        view = view.unsqueeze(len(view.shape))
    for _ in range(before):
        view = view.unsqueeze(0)
    return view


def _take(builder: Builder, out: View, x: View, dim: int, index: View, error: type[Exception], wrap: bool) -> None:
    """Replaces dimension `dim` of `x` by the dimensions of `index`."""
    position = _checked(builder, _padded(index, 0, len(x.shape) - dim - 1), x.shape[dim], error, wrap)
    rank = len(index.shape)
    rest = x._replace(
        shape=(*x.shape[:dim], *[1] * rank, *x.shape[dim + 1 :]),
        strides=(*x.strides[:dim], *[0] * rank, *x.strides[dim + 1 :]),
    )
    builder.store(out, load(rest, position * x.strides[dim]))


def _dim(x: View, dim: int) -> int:
    if not x.shape:
        raise Unsupported
    return dim % len(x.shape)


@rule("index_select")
def _index_select(builder: Builder, out: View, x: View, dim: int, index: View) -> None:
    dim = _dim(x, dim)
    error = RuntimeError if dim else IndexError  # as ATen's two kernels do
    _take(builder, out, x, dim, index if index.shape else index.unsqueeze(0), error, wrap=False)


@rule("embedding")
def _embedding(builder: Builder, out: View, weight: View, index: View, *_: Any) -> None:
    _take(builder, out, weight, 0, index, IndexError, wrap=False)


@rule("index.Tensor")
def _index(builder: Builder, out: View, x: View, indices: Sequence[View | None]) -> None:
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1:
        raise Unsupported
    _take(builder, out, x, *given[0], IndexError, wrap=True)


@rule("gather")
def _gather(builder: Builder, out: View, x: View, dim: int, index: View, sparse_grad: bool = False) -> None:
    dim = _dim(x, dim)
    if len(index.shape) != len(x.shape):
        raise Unsupported
    position = _checked(builder, index, x.shape[dim], RuntimeError)
    builder.store(out, load(x._replace(shape=index.shape).narrow(dim, 0, 1), position * x.strides[dim]))


def _scattered_to(builder: Builder, x: View, dim: int, index: View, source: View | Number) -> Expr:
    """Whether an element is written. Only with one index along `dim`, as in the gradient of a choice from each row."""
    dim = _dim(x, dim)
    if index.shape != x.narrow(dim, 0, 1).shape or (isinstance(source, View) and source.shape != index.shape):
        raise Unsupported
    return _checked(builder, index, x.shape[dim], RuntimeError).eq(iota(x.shape[dim], len(x.shape) - dim - 1))


@rule("scatter_add")
def _scatter_add(builder: Builder, out: View, x: View, dim: int, index: View, source: View) -> None:
    builder.store(out, where(_scattered_to(builder, x, dim, index, source), load(x) + load(source), load(x)))


@rule("scatter.src", "scatter.value")
def _scatter(builder: Builder, out: View, x: View, dim: int, index: View, source: View | Number) -> None:
    builder.store(out, where(_scattered_to(builder, x, dim, index, source), operand(source, x.dtype), load(x)))


def _store_at(builder: Builder, first: View, value: Expr, offset: Expr, shape: Sequence[int]) -> None:
    """For each element of `shape`, in order, writes `value` at `offset` from `first`, which is broadcast."""
    builder._add(Expr("store", first.dtype, (value, offset), first), tuple(shape), None)


@rule("index_copy")
def _index_copy(builder: Builder, out: View, x: View, dim: int, index: View, source: View) -> None:
    """Only in place. Of several writes to one element the last counts, as it does in ATen on one thread."""
    dim = _dim(x, dim)
    if out != x or len(index.shape) != 1 or len(source.shape) != len(x.shape):
        raise Unsupported
    if index.shape == (1,):  # as a scan stores what an iteration returns
        position = _checked(builder, index, x.shape[dim], IndexError)
        builder.store(x.narrow(dim, 0, 1), load(source), offset=position * x.strides[dim])
        return
    if not index.strides[0] or any(count > 1 and not stride for count, stride in zip(x.shape, x.strides)):
        raise Unsupported
    position = _checked(builder, _padded(index, 0, len(x.shape) - dim - 1), x.shape[dim], IndexError)
    _store_at(builder, x.narrow(dim, 0, 1), load(source), position * x.strides[dim], source.shape)


@rule("sort", "sort.stable")
def _sort(builder: Builder, out: View, indices: View, x: View, *args: Any, **options: Any) -> None:
    """Short rows, by counting the elements that come before each one. That has no branches, and is stable."""
    options = {"dim": -1, "descending": False} | dict(zip(("dim", "descending"), args)) | options
    dim, rank = _dim(x, options["dim"]), len(x.shape)
    if not x.size or not 1 < x.shape[dim] <= LONGEST_SORT or x.dtype == torch.bool:
        raise Unsupported
    out, indices, x = (view.permute(*(d for d in range(rank) if d != dim), dim) for view in (out, indices, x))
    count = x.shape[-1]
    own, other = load(x.unsqueeze(rank - 1)), load(x.unsqueeze(rank))  # [..., other, own]
    low, high = (own, other) if options["descending"] else (other, own)
    in_order = (low <= high) | high.ne(high)  # NaN counts as the largest
    reversed_order = (high <= low) | low.ne(low)
    comes_first = where(iota(count, 1).to(torch.int32) < iota(count).to(torch.int32), in_order, ~reversed_order)
    places = View.allocate(x.shape, torch.int32)
    builder.reduce("sum", comes_first.to(torch.int32), (*x.shape, count), [rank - 1], places.unsqueeze(rank - 1))
    for target, value in ((out, load(x)), (indices, iota(count))):
        offset = load(places).to(torch.int64) * target.strides[-1]
        _store_at(builder, target.narrow(rank - 1, 0, 1), value, offset, x.shape)


@rule("cat")
def _cat(builder: Builder, out: View, parts: Sequence[View], dim: int = 0) -> None:
    dim, start = _dim(out, dim), 0
    for part in parts:
        if part.size:
            builder.store(out.narrow(dim, start, part.shape[dim]), load(part))
            start += part.shape[dim]


@rule("stack")
def _stack(builder: Builder, out: View, parts: Sequence[View], dim: int = 0) -> None:
    _cat(builder, out, [part.unsqueeze(_dim(out, dim)) for part in parts], dim)


@rule("select_backward")
def _select_backward(builder: Builder, out: View, grad: View, sizes: Sequence[int], dim: int, index: int) -> None:
    dim = _dim(out, dim)
    hit = iota(sizes[dim], len(sizes) - dim - 1).eq(index % sizes[dim])
    builder.store(out, where(hit, load(grad.unsqueeze(dim)), 0))


@rule("slice_backward")
def _slice_backward(
    builder: Builder, out: View, grad: View, sizes: Sequence[int], dim: int, start: int, end: int, step: int
) -> None:
    dim = _dim(out, dim)
    taken = range(sizes[dim])[start:end:step]
    part = out.narrow(dim, taken.start, len(taken))
    strides = tuple(stride * step if d == dim else stride for d, stride in enumerate(part.strides))
    builder.store(out, const(0, out.dtype))
    builder.store(part._replace(strides=strides), load(grad))
