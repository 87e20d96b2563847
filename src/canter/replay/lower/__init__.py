"""Replaces each operator that has a native form by loops. Any other stays a call into ATen."""

from __future__ import annotations

from collections.abc import Callable

import torch

from canter.replay.graph import Buffer, Call, Graph, Loop, Node, Require, Scan, View, rewrite_blocks
from canter.replay.lower import activations, angles, division, indexing, pointwise, products, reductions
from canter.replay.lower.builder import RULES, Builder, constant_filled_by
from canter.replay.lower.expr import Expr, Unsupported, load
from canter.replay.target import Target

__all__ = [
    "activations",
    "angles",
    "division",
    "ignores_strides",
    "indexing",
    "lower",
    "pointwise",
    "products",
    "reductions",
]

NATIVE_DTYPES = {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
NATIVE_DTYPES |= {torch.float32, torch.float64}
ALLOCATIONS = {f"aten::{name}" for name in ("empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided")}


def lower(graph: Graph, target: Target) -> None:
    graph.nodes = rewrite_blocks(graph.nodes, lambda nodes: _lower_block(nodes, target))


def _lower_block(nodes: list[Node], target: Target) -> list[Node]:
    lowered: list[Node] = []
    constants: dict[Buffer, Expr] = {}
    allocated: list[Buffer] = []
    for node in nodes:
        if isinstance(node, Call) and _only_allocates(node):
            allocated += node.writes()
            continue
        for new in _lower_node(node, Builder(target, constants)):
            lowered.append(new)
            if isinstance(new, Scan):
                constants.clear()
                new.allocated_before = list(allocated)
            for buffer in new.writes():
                constants.pop(buffer, None)
                if isinstance(new, Loop) and (value := constant_filled_by(new)):
                    constants[buffer] = value
    return lowered


def _only_allocates(call: Call) -> bool:
    return call.operator.name().partition(".")[0] in ALLOCATIONS and not call.mutated


def _lower_node(node: Node, builder: Builder) -> list[Node]:
    if isinstance(node, Require):
        builder.check(load(node.condition).to(torch.bool), node.condition.shape, node.failure)
    elif not isinstance(node, Call):
        return [node]
    else:
        try:
            _apply_rule(node, builder)
        except Unsupported:
            return [products.writing_in_place(node)]
    return list(builder.loops)


def _rule_for(call: Call) -> tuple[Callable[..., None] | None, list[View | None]]:
    """The operator's rule, if it has one, and the views that this is to write."""
    namespace, _, name = call.operator.name().partition("::")
    packet, _, overload = name.partition(".")
    results = call.results
    if packet.endswith("_") and not packet.endswith("__"):  # the same rule, with the first operand as the result
        packet, results = packet[:-1], [call.args[0]]
    return RULES.get(f"{packet}.{overload}" if overload else packet) if namespace == "aten" else None, results


def ignores_strides(call: Call) -> bool:
    """Whether the call is sure to compute the same values, about as fast, however its tensors lie in memory."""
    function = _rule_for(call)[0]
    if function is None:
        return call.removable and torch.Tag.pointwise in call.operator.tags
    return function.__module__ != products.__name__


def _apply_rule(call: Call, builder: Builder) -> None:
    function, results = _rule_for(call)
    if function is None or not all(map(_is_native, [*call.args, *call.kwargs.values(), *results])):
        raise Unsupported
    function(builder, *results, *call.args, **call.kwargs)


def _is_native(operand: object) -> bool:
    if type(operand) is list:
        return all(map(_is_native, operand))
    return operand.dtype in NATIVE_DTYPES if isinstance(operand, View) else not isinstance(operand, complex)
