"""A rule for sorting short rows, as of quantiles. Comparing all pairs in vectors beats branching on a few."""

from __future__ import annotations

import torch

from canter.replay.graph import View
from canter.replay.lower.builder import Builder, rule
from canter.replay.lower.expr import Expr, Unsupported, iota, load, where

LONGEST_SORT = 128


def _not_after(a: Expr, b: Expr) -> Expr:
    """NaN is the largest number, as in PyTorch."""
    return (a <= b) | b.ne(b)


@rule("sort")
def _sort(builder: Builder, values: View, indices: View, x: View, dim: int = -1, descending: bool = False) -> None:
    """Stable. An element's rank is the number of those that go before it."""
    if not x.shape or not 0 < x.shape[dim] <= LONGEST_SORT:
        raise Unsupported
    last = len(x.shape) - 1
    order = [*(other for other in range(last + 1) if other != dim % (last + 1)), dim]
    values, indices, x = (view.permute(*order) for view in (values, indices, x))
    count = x.shape[last]
    pairs = (*x.shape, count)
    positions, ranks, sources = (View.allocate(shape, torch.int32) for shape in ((count,), x.shape, x.shape))
    builder.store(positions, iota(count))

    this, other = load(x.unsqueeze(last)), load(x.unsqueeze(last + 1))
    position, other_position = load(positions), load(positions.unsqueeze(1))
    if descending:
        this, other = other, this
    is_before = where(other_position < position, _not_after(other, this), ~_not_after(this, other))
    builder.reduce("sum", is_before.to(torch.int32), pairs, [last], ranks.unsqueeze(last))

    found = where(load(ranks.unsqueeze(last + 1)).eq(position), other_position, 0)
    builder.reduce("max", found, pairs, [last], sources.unsqueeze(last))
    source = load(sources).to(torch.int64)
    builder.store(indices, source)
    builder.store(values, load(x.narrow(last, 0, 1), source * x.strides[last]))


@rule("sort.stable")
def _stable_sort(
    builder: Builder, values: View, indices: View, x: View, stable: bool | None, dim: int = -1, descending: bool = False
) -> None:
    _sort(builder, values, indices, x, dim, descending)
