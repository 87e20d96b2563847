"""Lays buffers out in one arena, reusing the memory of those that are no longer needed."""

from __future__ import annotations

import bisect
import enum
from dataclasses import dataclass

from canter.replay.graph import Buffer, Graph, Node, Place, Scan, every_node

ALIGNMENT = 64


class Slot(enum.IntEnum):
    """The start of a program's address table. All but the first are for kernels that threads share."""

    ARENA = 0
    SHARE = 1
    POOL = 2
    THREADS = 3
    USE_OPENMP = 4


@dataclass(frozen=True)
class Layout:
    offsets: dict[Buffer, int]
    """Bytes from the start of the arena."""
    nbytes: int
    slots: dict[Buffer, int]
    """Where the address of each outside buffer is in the address table."""


def plan_memory(graph: Graph) -> Layout:
    spans = _lifetimes(graph)
    offsets: dict[Buffer, int] = {}
    slots: dict[Buffer, int] = {}
    occupied: list[tuple[int, int, int]] = []  # (first byte, end, time of the last use), by address
    nbytes = 0
    for buffer, (first, last) in sorted(spans.items(), key=lambda item: item[1][0]):
        if buffer.place is Place.OUTSIDE:
            slots[buffer] = len(Slot) + len(slots)
            continue
        # The extra line keeps buffers whose sizes are powers of two from competing for the same cache sets.
        size = (buffer.nbytes // ALIGNMENT + 1) * ALIGNMENT
        occupied = [entry for entry in occupied if entry[2] >= first]
        start = 0
        for begin, end, _ in occupied:
            if begin - start >= size:
                break
            start = end
        bisect.insort(occupied, (start, start + size, last))
        offsets[buffer] = start
        nbytes = max(nbytes, start + size)
    return Layout(offsets, nbytes, slots)


def refuse_shared_memory(graph: Graph) -> None:
    """Every pass takes two buffers for separate memory, but two storages made from one NumPy array are not."""
    nodes = list(every_node(graph.nodes))
    written = {buffer for node in nodes for buffer in node.writes()}
    used = written.union(*(node.reads() for node in nodes))
    spans = [(b.storage.data_ptr(), b.nbytes, b in written) for b in used if b.storage is not None and b.nbytes]
    end_of_any = end_of_written = 0
    for start, nbytes, is_written in sorted(spans):
        if start < (end_of_any if is_written else end_of_written):
            raise ValueError("it changes a tensor whose memory another shares without being a view of it")
        end_of_any = max(end_of_any, start + nbytes)
        end_of_written = max(end_of_written, start + nbytes if is_written else 0)


def _lifetimes(graph: Graph) -> dict[Buffer, tuple[int, int]]:
    """The times of each buffer's first and last use. One that is used both in and outside a scan lasts through it."""
    lasting = [*graph.inputs, *graph.outputs, *(draw.target for draw in graph.draws)]
    spans = {view.buffer: (0, 0) for view in lasting}
    scans: list[tuple[int, int]] = []
    time = 0

    def use(node: Node) -> None:
        nonlocal time
        time += 1
        for buffer in node.reads() + node.writes():
            spans[buffer] = (spans.get(buffer, (time,))[0], time)

    def visit(nodes: list[Node]) -> None:
        for node in nodes:
            use(node)
            if isinstance(node, Scan):
                start = time
                visit(node.body)
                use(node)
                scans.append((start, time))
                for buffer in spans.keys() & set(node.allocated_before):
                    spans[buffer] = (min(spans[buffer][0], start), spans[buffer][1])

    visit(graph.nodes)
    for buffer, (first, last) in spans.items():
        for start, end in scans:
            if (start < first < end) != (start < last < end):
                first, last = min(first, start), max(last, end)
        spans[buffer] = (first, last) if buffer.place is Place.TEMPORARY else (0, time)
    return spans
