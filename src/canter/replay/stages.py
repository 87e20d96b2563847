"""Splits a large reduction over an outer dimension, as a loss or a bias gradient is, into parts and their total.

Each part is a compact piece of memory, and can be a task for another thread. The parts follow from the shape alone,
so the result does not depend on the number of threads.
"""

from __future__ import annotations

import math

from canter.replay.graph import REDUCTIONS, Access, Buffer, Loop, Node, Op, merged_walk, strides_of

SMALLEST_SPLIT = 1 << 15
MOST_PARTS = 32
FEWEST_TERMS = 16
"""In each sum of a part, so that the second stage is a small share of the work."""


def in_two_stages(nodes: list[Node]) -> list[Node]:
    return [stage for node in nodes for stage in (_stages(node) if isinstance(node, Loop) else [node])]


def _stages(loop: Loop) -> list[Loop]:
    reductions = [number for number, op in enumerate(loop.ops) if op.code in REDUCTIONS]
    if not reductions or loop.size < SMALLEST_SPLIT:
        return [loop]
    shape = loop.shape()
    kept = [dim for dim, stride in enumerate(strides_of(loop.ops[reductions[0]].attr.walk, shape)) if stride]
    results = math.prod(shape[dim] for dim in kept)
    most = min(MOST_PARTS, loop.size // results // FEWEST_TERMS)
    parts = next((count for count in range(most, 1, -1) if shape[0] % count == 0), 1)
    if 0 in kept or parts == 1:
        return [loop]

    steps = [(parts, results), (shape[0] // parts, 0)]
    for dim in range(1, len(shape)):
        steps.append((shape[dim], math.prod(shape[inner] for inner in kept if inner > dim) if dim in kept else 0))
    ops, totals = list(loop.ops), []
    for number in reductions:
        op = loop.ops[number]
        partial = Access(Buffer(parts * results * op.dtype.itemsize), op.dtype, 0, merged_walk(steps))
        ops[number] = op._replace(attr=partial)
        strides = strides_of(op.attr.walk, shape)
        target = op.attr._replace(walk=merged_walk([(parts, 0), *((shape[dim], strides[dim]) for dim in kept)]))
        load = Op("load", op.dtype, (), partial._replace(walk=((parts * results, 1),)))
        totals.append(Loop(parts * results, [load, op._replace(args=(0,), attr=target)]))
    return [Loop(loop.size, ops), *totals]
