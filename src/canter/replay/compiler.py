"""From a recorded graph to machine code: through every pass or, for a graph seen before, straight from the cache."""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import json
from pathlib import Path
from typing import Any, NamedTuple

import torch

from canter.replay import cache, jit
from canter.replay.emit import emit
from canter.replay.graph import Buffer, Call, Draw, Failure, Graph, Loop, Node, Require, View, every_node
from canter.replay.images.channels_last import store_channels_last
from canter.replay.lower import lower
from canter.replay.lower.products import writing_in_place
from canter.replay.memory import Layout, plan_memory, refuse_shared_memory
from canter.replay.noise import Noise
from canter.replay.simplify import simplify
from canter.replay.target import Target
from canter.version import __version__


class Compiled(NamedTuple):
    code: jit.MachineCode
    layout: Layout
    pauses: list[Call | Draw | None]
    failures: list[Failure]
    kernel_count: int
    was_cached: bool
    key: str
    """Of the graph as it was recorded: the same in any process."""


def compile_graph(graph: Graph, target: Target) -> Compiled:
    refuse_shared_memory(graph)
    store_channels_last(graph)  # before the tape, whose numbers have to cover the calls that this makes
    tape = _Tape(graph, target)
    if compiled := tape.recall():
        return compiled
    lower(graph, target)
    simplify(graph)
    layout = plan_memory(graph)
    module = emit(graph, layout, target)
    code, was_cached = jit.load(module.text, target)
    kernel_count = sum(isinstance(node, Loop) for node in every_node(graph.nodes))
    compiled = Compiled(code, layout, module.pauses, module.failures, kernel_count, was_cached, tape.key)
    tape.remember(compiled)
    return compiled


@functools.cache
def _compiler_version() -> str:
    """Covers this package's own source, so that editing a pass cannot leave old code in use."""
    sources = sorted(Path(__file__).parent.rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    return f"{__version__} {torch.__version__} {jit.llvm_version()} {digest}"


class _Tape:
    """A graph as it was recorded, with a number for each node and buffer by which a cache entry refers to it."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.target = target
        self.nodes = list(every_node(graph.nodes))
        self.buffers: dict[Buffer, int] = {}
        for number, node in enumerate(self.nodes):
            if isinstance(node, Call | Draw):
                node.number = number
        description = [_compiler_version(), target, target.lanes(), target.registers, self._describe(graph)]
        description += [(buffer.nbytes, buffer.place.name) for buffer in self.buffers]
        self.key = hashlib.sha256(repr(description).encode()).hexdigest()

    def _describe(self, value: Any) -> Any:
        """`value` with all that is particular to one model left out."""
        if type(value) is View:
            return self.buffers.setdefault(value.buffer, len(self.buffers)), *value[1:]
        if type(value) in (list, tuple):
            return [self._describe(item) for item in value]
        if type(value) is dict:
            return {name: self._describe(item) for name, item in value.items()}
        if isinstance(value, Node | Graph):
            return type(value).__name__, [self._describe(getattr(value, f.name)) for f in dataclasses.fields(value)]
        return None if isinstance(value, Noise) else repr(value)

    def _errors(self) -> list[type[Exception]]:
        return [IndexError, RuntimeError, *(node.failure.error for node in self.nodes if isinstance(node, Require))]

    def remember(self, compiled: Compiled) -> None:
        layout, numbers, errors = compiled.layout, self.buffers, self._errors()
        entry = {
            "code": compiled.code.key,
            "offsets": [(numbers[buffer], offset) for buffer, offset in layout.offsets.items() if buffer in numbers],
            "nbytes": layout.nbytes,
            "slots": [(numbers[buffer], slot) for buffer, slot in layout.slots.items()],
            "pauses": [work and work.number for work in compiled.pauses],
            "failures": [(errors.index(error), message) for error, message in compiled.failures],
            "kernels": compiled.kernel_count,
        }
        cache.write_entry(self.key, json.dumps(entry).encode())

    def recall(self) -> Compiled | None:
        entry = json.loads(cache.read_entry(self.key) or "null")
        code = entry and jit.find(entry["code"], self.target)
        if not code:
            return None
        buffers, errors = list(self.buffers), self._errors()
        offsets, slots = ({buffers[number]: place for number, place in entry[name]} for name in ("offsets", "slots"))
        pauses: list[Any] = [None if number is None else self.nodes[number] for number in entry["pauses"]]
        pauses = [writing_in_place(work) if isinstance(work, Call) else work for work in pauses]
        failures = [Failure(errors[number], message) for number, message in entry["failures"]]
        layout = Layout(offsets, entry["nbytes"], slots)
        return Compiled(code, layout, pauses, failures, entry["kernels"], True, self.key)
