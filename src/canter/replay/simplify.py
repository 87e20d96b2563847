"""Removes work whose result nobody reads, and merges loops so that values stay in registers."""

from __future__ import annotations

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from canter.replay.graph import (
    REDUCTIONS,
    WRITES,
    Access,
    Buffer,
    Call,
    DotProduct,
    Graph,
    Loop,
    Node,
    Op,
    Place,
    Scan,
    StopIf,
    every_node,
    rewrite_blocks,
)
from canter.replay.hoisting import hoist_invariants
from canter.replay.stages import in_two_stages

MOST_OPS = 300
"""Larger loops save no more memory traffic, and spill registers."""


def simplify(graph: Graph) -> None:
    remove_dead_code(graph)
    hoist_invariants(graph)
    graph.nodes = rewrite_blocks(graph.nodes, fuse)
    remove_dead_code(graph)
    graph.nodes = rewrite_blocks(graph.nodes, in_two_stages)


# Dead code


def remove_dead_code(graph: Graph) -> None:
    """Keeps checks, random operators, writes to lasting memory, and whatever those depend on."""
    live: set[Buffer] = set()

    def matters(buffer: Buffer) -> bool:
        return buffer in live or buffer.place is not Place.TEMPORARY

    def needed(node: Node) -> Node | None:
        if isinstance(node, Loop):
            return _without_dead_ops(node, [op.code not in WRITES or matters(op.attr.buffer) for op in node.ops])
        if isinstance(node, Call) and node.removable and not any(map(matters, node.writes())):
            return None
        return node

    backwards = list(every_node(graph.nodes))[::-1]
    known = -1
    while known < len(live):  # what a scan's body writes last, its next iteration may read first
        known = len(live)
        kept = {}
        for node in backwards:
            if survivor := needed(node):
                kept[node] = survivor
                live.update(survivor.reads())
    graph.nodes = rewrite_blocks(graph.nodes, lambda nodes: [kept[node] for node in nodes if node in kept])


def _without_dead_ops(loop: Loop, allowed: list[bool]) -> Loop | None:
    used = [ok and (op.code in WRITES or op.code == "check") for op, ok in zip(loop.ops, allowed)]
    for position in range(len(used) - 1, -1, -1):
        if used[position]:
            for arg in loop.ops[position].args:
                used[arg] = True
    if all(used):
        return loop
    ops: list[Op] = []
    moved = {}
    for position, op in enumerate(loop.ops):
        if used[position]:
            moved[position] = len(ops)
            ops.append(op._replace(args=tuple(moved[arg] for arg in op.args)))
    return Loop(loop.size, ops, loop.product if any(op.code == "product" for op in ops) else None) if ops else None


# Fusion

_CHECKS = Buffer(0)
"""Stands for "no check has failed": checks write it, and whatever can be seen from outside reads it."""


class _Touch(NamedTuple):
    access: Access | None
    """None if the node may touch any part of the buffer on any iteration."""
    writes: bool
    elementwise: bool


class _Group:
    """Nodes that will run as one."""

    def __init__(self, node: Node) -> None:
        self.nodes = [node]
        self.touches: dict[Buffer, set[_Touch]] = defaultdict(set)
        self.reads, self.writes = set(node.reads()), set(node.writes())
        self.size, self.op_count, self.has_product = 0, 0, False
        self.stays_alone = False
        self.scatters = False
        """Whether it stores through an index. Those may repeat, so neither tiles nor threads may reorder it."""
        self.streams: set[Access] = set()
        """What it reads along the whole loop, and so could share with another."""
        self.cuts: set[int] = set()
        self.reduced: set[tuple[Any, ...]] = set()
        if isinstance(node, Loop):
            self._describe(node)
        if not isinstance(node, Loop) or any(buffer.place is Place.OUTSIDE for buffer in self.writes):
            self.reads.add(_CHECKS)

    def _describe(self, loop: Loop) -> None:
        self.size, self.op_count, self.cuts = loop.size, len(loop.ops), loop.cuts()
        if loop.product:
            self.has_product, self.stays_alone = True, isinstance(loop.product, DotProduct)
            for operand in (loop.product.left, loop.product.right):
                self.touches[operand.buffer].add(_Touch(None, False, False))
        for op in loop.ops:
            if op.code == "check":
                self.writes.add(_CHECKS)
            elif isinstance(op.attr, Access):
                indexed = len(op.args) > (op.code != "load")
                self.scatters |= indexed and op.code == "store"
                touch = _Touch(None if indexed else op.attr, op.code != "load", op.code not in REDUCTIONS)
                self.touches[op.attr.buffer].add(touch)
                if op.code == "load" and touch.access and any(stride for _, stride in op.attr.walk):
                    self.streams.add(op.attr)
            if op.code in REDUCTIONS:
                self.reduced.add(_reduced_pattern(op.attr))

    def accepts(self, other: _Group) -> bool:
        if not self.size or self.size != other.size or self.op_count + other.op_count > MOST_OPS:
            return False
        if self.stays_alone or other.stays_alone:
            return False
        cuts, reduced = sorted(self.cuts | other.cuts), self.reduced | other.reduced
        if any(outer % inner for inner, outer in itertools.pairwise(cuts)) or len(reduced) > 1:
            return False
        for one, two in ((self, other), (other, self)):
            if one.has_product and (two.has_product or two.scatters or reduced or len(cuts) > len(one.cuts)):
                return False
            if _CHECKS in one.writes and _CHECKS in two.reads:
                return False
        shared = self.touches.keys() & other.touches.keys()
        return not any(_clash(a, b) for key in shared for a in self.touches[key] for b in other.touches[key])

    def absorb(self, other: _Group, *, before: bool) -> None:
        self.nodes = other.nodes + self.nodes if before else self.nodes + other.nodes
        for buffer, touches in other.touches.items():
            self.touches[buffer] |= touches
        self.reads |= other.reads
        self.writes |= other.writes
        self.streams |= other.streams
        self.cuts |= other.cuts
        self.reduced |= other.reduced
        self.op_count += other.op_count
        self.has_product |= other.has_product
        self.scatters |= other.scatters


def _reduced_pattern(access: Access) -> tuple[Any, ...]:
    runs: list[tuple[int, bool]] = []
    for count, stride in access.walk:
        same = runs and runs[-1][1] == (stride == 0)
        runs.append((runs.pop()[0] * count if same else count, stride == 0))
    return tuple(runs)


def _clash(a: _Touch, b: _Touch) -> bool:
    """Whether running the two iteration by iteration could differ from running one after the other."""
    if not (a.writes or b.writes):
        return False
    if a.access is None or b.access is None:
        return True
    if a.access == b.access and a.elementwise and b.elementwise:
        return False
    return a.access.overlaps(b.access)


def fuse(nodes: list[Node]) -> list[Node]:
    """Merges loops within each stretch that has no control flow in it."""
    fused: list[Node] = []
    stretch: list[_Group] = []
    for node in [*nodes, None]:
        if node is None or isinstance(node, Scan | StopIf):
            # Producers meet their consumers first. Loops that only share an operand would otherwise pull them apart.
            stretch = _sweep(_sweep(stretch)[::-1], backwards=True)[::-1]
            stretch = _sweep(stretch, siblings=True)
            fused += [_joined(group.nodes) for group in stretch] + ([node] if node else [])
            stretch = []
        else:
            stretch.append(_Group(node))
    return fused


def _sweep(groups: Iterable[_Group], backwards: bool = False, siblings: bool = False) -> list[_Group]:
    """Merges each group into the last one before it that it depends on or, with `siblings`, a later related one."""
    placed: list[_Group] = []
    last_read: dict[Buffer, int] = {}
    last_write: dict[Buffer, int] = {}
    by_size: dict[int, list[int]] = defaultdict(list)
    last_call = -1
    for group in groups:
        barrier = max(
            [last_write.get(buffer, -1) for buffer in group.reads | (group.writes - {_CHECKS})]
            + [last_read.get(buffer, -1) for buffer in group.writes],
            default=-1,
        )
        # Crossing a call would keep its large operands alive, and a memory-bound pass gains little from merging.
        same_size = by_size[group.size]
        candidates = same_size[bisect.bisect_left(same_size, max(barrier, last_call)) :]
        for position in candidates[:8]:
            host = placed[position]
            related = position == barrier or (siblings and (group.size == 1 or host.streams & group.streams))
            if related and host.accepts(group):
                host.absorb(group, before=backwards)
                break
        else:
            position = len(placed)
            placed.append(group)
            same_size.append(position)
            last_call = last_call if group.size else position
        for last, buffers in ((last_read, group.reads), (last_write, group.writes)):
            for buffer in buffers:
                last[buffer] = max(position, last.get(buffer, -1))
    return placed


def _joined(nodes: list[Node]) -> Node:
    """One loop for several: a value just stored is not loaded again, and nothing is computed twice."""
    loops = [node for node in nodes if isinstance(node, Loop)]
    if not loops:
        return nodes[0]
    ops: list[Op] = []
    computed: dict[tuple[Any, ...], int] = {}
    stored: dict[Access, int] = {}
    overwritten = set()
    for loop in loops:
        moved: list[int] = []
        for op in loop.ops:
            op = Op(op.code, op.dtype, tuple([moved[arg] for arg in op.args]), op.attr)
            key = (*op, str(op.attr)) if op.code == "const" else op  # 0.0 equals -0.0
            if op.code == "load" and not op.args and op.attr in stored:
                position = ops[stored[op.attr]].args[0]
            elif op.code in WRITES or key not in computed:
                position = computed[key] = len(ops)
                ops.append(op)
            else:
                position = computed[key]
            if op.code == "store" and len(op.args) == 1:
                overwritten.add(stored.get(op.attr))
                stored[op.attr] = position
            moved.append(position)
    joined = Loop(loops[0].size, ops, next((loop.product for loop in loops if loop.product), None))
    return _without_dead_ops(joined, [position not in overwritten for position in range(len(ops))]) or joined
