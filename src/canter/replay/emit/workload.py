"""How long a kernel takes, judged from its shape alone, and so whether several threads repay the trouble."""

from __future__ import annotations

from collections.abc import Iterator

from canter.replay.emit.maths import COSTS
from canter.replay.emit.scheduler import MOST_THREADS
from canter.replay.graph import Loop, Node, Scan

CYCLES_PER_THREAD = 8_000
"""The least work worth handing to a thread that is awake: dealing and collecting take some hundreds of cycles."""
HEAVY = 50_000
"""Cycles. A program that spends little of its time in kernels this long leaves the other cores alone."""
MOST_TASKS = MOST_THREADS
VECTOR_BYTES = 32
"""Whatever the processor, so that the same programs use threads on all."""


def cycles(loop: Loop) -> int:
    """About one vector instruction a cycle, and two in a product."""
    steps = sum(COSTS.get(op.code, 1) for op in loop.ops if op.code != "const")
    if loop.product:
        left = loop.product.left
        return loop.size * (steps + left.shape[1] // 2) // (VECTOR_BYTES // left.dtype.itemsize)
    return loop.size * steps // (VECTOR_BYTES // 4)


def threads_repaid(loop: Loop) -> int:
    return max(1, min(cycles(loop) // CYCLES_PER_THREAD, MOST_THREADS))


def is_worth_sharing(nodes: list[Node]) -> bool:
    kernels = list(_kernels(nodes, 1))
    heavy = sum(each * runs for each, runs in kernels if each >= HEAVY)
    return 4 * heavy > sum(each * runs for each, runs in kernels)


def _kernels(nodes: list[Node], runs: int) -> Iterator[tuple[int, int]]:
    """The cycles that each takes, and how often it runs."""
    for node in nodes:
        if isinstance(node, Loop):
            yield cycles(node), runs
        elif isinstance(node, Scan):
            yield from _kernels(node.body, runs * node.length)
