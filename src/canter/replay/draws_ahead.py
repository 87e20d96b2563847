"""Moves the drawing of noise out of a scan, where each draw would be a return to Python."""

from __future__ import annotations

import torch

from canter.replay.graph import Call, Draw, Graph, Place, Scan, StopIf, View, every_node


def hoist_draws(graph: Graph, scan: Scan) -> None:
    """Has the noise of all iterations drawn before the program starts, wherever that gives the very same numbers.

    It does for a source that the body asks for one kind of noise only, and that has not been used on the way there.
    """
    nodes = list(every_node(graph.nodes))
    if scan.reverse or scan not in graph.nodes or any(isinstance(node, StopIf) for node in nodes):
        return
    draws = [node for node in nodes if isinstance(node, Draw)]
    for noise in dict.fromkeys(draw.noise for draw in draws):
        own = [draw for draw in draws if draw.noise is noise]
        if len({(draw.kind, draw.target.dtype) for draw in own}) > 1 or any(draw not in scan.body for draw in own):
            continue
        width, start = sum(draw.target.size for draw in own), 0
        table = View.allocate((scan.length, width), own[0].target.dtype, Place.PINNED)
        graph.draws.append(Draw(noise, own[0].kind, table))
        for draw in own:
            size = draw.target.size
            operands = table.narrow(1, start, size), 0, scan.counter
            row = draw.target._replace(shape=(1, size), strides=(size, 1))
            scan.body[scan.body.index(draw)] = Call(torch.ops.aten.index_select.default, operands, {}, [row], [])
            start += size
