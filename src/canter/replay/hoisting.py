"""Moves work that is the same in every iteration of a scan, such as packing weights that only act, to before it."""

from __future__ import annotations

from collections import Counter

from canter.replay.graph import Buffer, Graph, Loop, Node, Place, Scan, every_node, rewrite_blocks


def hoist_invariants(graph: Graph) -> None:
    """Inner scans go first, so that a loop may leave several."""
    writers = _writers(graph.nodes)

    def hoisted(nodes: list[Node]) -> list[Node]:
        return [each for node in nodes for each in (*_take_invariants(node, writers), node)]

    graph.nodes = rewrite_blocks(graph.nodes, hoisted)


def _writers(nodes: list[Node]) -> Counter[Buffer]:
    return Counter(buffer for node in every_node(nodes) for buffer in node.writes())


def _take_invariants(scan: Node, writers: Counter[Buffer]) -> list[Node]:
    """A check stays, as does a write that can be seen from outside: an earlier stop or failure has to prevent them."""
    if not isinstance(scan, Scan) or scan.length == 1:
        return []
    changing = set(_writers([scan]))
    taken: list[Node] = []
    kept: list[Node] = []
    for node in scan.body:
        is_invariant = (
            isinstance(node, Loop)
            and changing.isdisjoint(node.reads())
            and all(op.code != "check" for op in node.ops)
            and all(buffer.place is Place.TEMPORARY and writers[buffer] == 1 for buffer in node.writes())
        )
        (taken if is_invariant else kept).append(node)
        if is_invariant:
            changing.difference_update(node.writes())
    scan.body = kept
    return taken
