"""Writes a graph as one LLVM module: a kernel for each distinct loop, and an entry point that calls them in order.

The entry point is `i32 run(ptr table, i32 resume)`. It returns 0 when the program is done, a negative number for the
check that failed, or a positive number for work that Python has to do, after which it is called again with that
number. Nothing calls back into Python, so exceptions and Ctrl-C behave as usual. All addresses come from the table,
so the same code serves every model of the same shape.

A module whose kernels are shared among threads also has `i32 threads()`, the most that any of them can use.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from canter.replay.emit.blocks import BlockedProductKernel, needs_blocks
from canter.replay.emit.body import Body
from canter.replay.emit.dots import DotKernel
from canter.replay.emit.ir import Function, Value
from canter.replay.emit.loops import LoopKernel
from canter.replay.emit.mode import flushing_denormals, function_attributes
from canter.replay.emit.products import ProductKernel
from canter.replay.emit.scheduler import ENTRY
from canter.replay.emit.windows import WindowKernel
from canter.replay.emit.workload import is_worth_sharing, threads_repaid
from canter.replay.graph import Buffer, Call, DotProduct, Draw, Failure, Graph, Loop, Node, Scan, StopIf, View
from canter.replay.memory import Layout, Slot
from canter.replay.target import Target
from canter.replay.windows import WindowProduct

THREADS = "canter_threads"
WORK_BETWEEN_PAUSES = 1 << 30
"""Scalar operations, some tens of milliseconds of them, after which a scan lets Python look for Ctrl-C."""


@dataclass(frozen=True)
class Module:
    text: str
    pauses: list[Call | Draw | None]
    """What Python has to do for each positive status, from 1; None is nothing."""
    failures: list[Failure]
    """What to raise for each negative status, from -1."""


def emit(graph: Graph, layout: Layout, target: Target) -> Module:
    return _Writer(layout, target).write(graph)


def _work(nodes: list[Node]) -> int:
    total = 0
    for node in nodes:
        if isinstance(node, Loop):
            total += 100 + node.size * (len(node.ops) + (node.product.left.shape[1] if node.product else 0))
        elif isinstance(node, Scan):
            total += node.length * _work(node.body)
    return total


def _argument(number: int) -> str:
    return f"getelementptr ptr, ptr %arguments, i64 {number}"


class _Writer:
    """Keeps no value in a register from one node to the next, because the entry point may be resumed anywhere."""

    def __init__(self, layout: Layout, target: Target) -> None:
        self.layout, self.target = layout, target
        self.code = Function()
        self.kernels: dict[str, str] = {}
        self.pauses: list[Call | Draw | None] = []
        self.failures: list[Failure] = []
        self.stop_label = ""
        self.shares = False
        self.most_threads = 1
        self.most_arguments = 0

    def write(self, graph: Graph) -> Module:
        code = self.code
        self.shares = is_worth_sharing(graph.nodes)
        code.start_block("resume0")
        self._block(graph.nodes)
        code.lines.append("ret i32 0")
        cases = " ".join(f"i32 {status}, label %resume{status}" for status in range(1, len(self.pauses) + 1))
        code.lines[1:1] = [
            f"%arguments = alloca ptr, i32 {self.most_arguments}",
            "%arena = load ptr, ptr %table",
            f"switch i32 %resume, label %resume0 [{cases}]",
        ]
        parts = [f"define internal i32 {name}{text}" for text, name in self.kernels.items()]
        parts.append("define internal i32 @nodes(ptr %table, i32 %resume) #0 {\n" + "\n".join(code.lines) + "\n}")
        parts += [self._entry_point(), *sorted(code.declarations), function_attributes(self.target)]
        if self.most_threads > 1:
            convention = self.target.calling_convention
            parts.append(f"define {convention} i32 @{THREADS}() #0 {{\nret i32 {self.most_threads}\n}}")
        return Module("\n".join(parts), self.pauses, self.failures)

    def _entry_point(self) -> str:
        enter, leave, declarations = flushing_denormals(self.target)
        self.code.declarations |= declarations
        lines = [*enter, "%status = call i32 @nodes(ptr %table, i32 %resume)", *leave, "ret i32 %status"]
        heading = f"define {self.target.calling_convention} i32 @{ENTRY}(ptr %table, i32 %resume) #0"
        return heading + " {\n" + "\n".join(lines) + "\n}"

    def _value(self, text: str, dtype: torch.dtype = torch.int64) -> Value:
        return self.code.emit(text, dtype, pure=False)

    def _pointer(self, buffer: Buffer) -> str:
        if buffer in self.layout.offsets:
            return self._value(f"getelementptr i8, ptr %arena, i64 {self.layout.offsets[buffer]}").text
        return self._slot(self.layout.slots[buffer])

    def _slot(self, number: int) -> str:
        slot = self._value(f"getelementptr ptr, ptr %table, i64 {number}")
        return self._value(f"load ptr, ptr {slot.text}").text

    def _element(self, view: View) -> str:
        return self.code.address(self._pointer(view.buffer), view.dtype, view.offset)

    def _branch(self, condition: Value, label: str) -> None:
        """Goes to `label` if `condition` holds, and otherwise on."""
        following = self.code.name("next")
        self.code.lines.append(f"br {condition}, label %{label}, label %{following}")
        self.code.start_block(following)

    def _block(self, nodes: list[Node]) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                self._call_kernel(node)
            elif isinstance(node, Scan):
                self._scan(node)
            elif isinstance(node, StopIf):
                self._branch(self.code.load(self._element(node.condition), torch.bool), self.stop_label)
            else:
                assert isinstance(node, Call | Draw), "the graph has not been lowered"
                self._pause(node)

    def _pause(self, work: Call | Draw | None) -> None:
        self.pauses.append(work)
        self.code.lines.append(f"ret i32 {len(self.pauses)}")
        self.code.start_block(f"resume{len(self.pauses)}")

    def _define(self, parameters: list[str], lines: list[str]) -> str:
        text = f"({', '.join(parameters)}) #0 {{\n" + "\n".join(lines) + "\n}"
        return self.kernels.setdefault(text, f"@kernel{len(self.kernels)}")

    def _kernel(self, loop: Loop, threads: int) -> Body:
        if not loop.product:
            return LoopKernel(loop, self.target, threads)
        if isinstance(loop.product, WindowProduct):
            return WindowKernel(loop, self.target, threads)
        if isinstance(loop.product, DotProduct):
            return DotKernel(loop, self.target, threads)
        if threads > 1 or needs_blocks(loop):
            return BlockedProductKernel(loop, self.target, threads)
        return ProductKernel(loop, self.target)

    def _share(self, name: str, pointers: list[str], tasks: int, threads: int) -> Value:
        """Has the pool run a kernel's tasks. Its pointers go by way of this thread's stack."""
        lines, numbers = [], range(len(pointers))
        for number, pointer in enumerate(pointers):
            self.code.lines.append(f"store {pointer}, ptr {self._value(_argument(number)).text}")
            lines += [f"%at{number} = {_argument(number)}", f"%p{number} = load ptr, ptr %at{number}"]
        lines += [f"%status = call i32 {name}({''.join(f'ptr %p{n}, ' for n in numbers)}i64 %task)", "ret i32 %status"]
        task = self._define(["ptr %arguments", "i64 %task"], lines)
        self.most_threads = max(self.most_threads, threads)
        self.most_arguments = max(self.most_arguments, len(pointers))
        operands = f"ptr %table, ptr {task}, ptr %arguments, i64 {tasks}, i64 {threads}"
        return self._value(f"call i32 {self._slot(Slot.SHARE.value)}({operands})", torch.int32)

    def _call_kernel(self, loop: Loop) -> None:
        code = self.code
        threads = threads_repaid(loop) if self.shares else 1
        kernel = self._kernel(loop, threads)
        parameters = [f"ptr noalias %p{number}" for number in range(len(kernel.buffers))]
        name = self._define(parameters + ["i64 %task"] * (kernel.tasks > 1), [*kernel.code.lines, "ret i32 0"])
        code.declarations |= kernel.code.declarations
        pointers = [f"ptr {code.address(self._pointer(key), torch.uint8, at)}" for key, at in kernel.starts.items()]
        if kernel.tasks > 1:
            status = self._share(name, pointers, kernel.tasks, min(threads, kernel.tasks))
        else:
            status = self._value(f"call i32 {name}({', '.join(pointers)})", torch.int32)
        if kernel.failures:
            passed = code.name("passed")
            self._branch(code.compare("eq", status, 0), passed)
            code.lines.append(f"ret {code.binary('sub', -len(self.failures), status)}")
            code.start_block(passed)
            self.failures += kernel.failures

    def _scan(self, scan: Scan) -> None:
        code, outermost = self.code, not self.stop_label
        head = code.name("scan")
        self.stop_label = self.stop_label or f"{head}.end"
        first, last, step = (scan.length - 1, 0, -1) if scan.reverse else (0, scan.length - 1, 1)
        code.store(code.const(first), self._element(scan.counter))
        code.lines.append(f"br label %{head}")
        code.start_block(head)
        self._block(scan.body)
        work = max(_work(scan.body), 1)
        if work * scan.length > WORK_BETWEEN_PAUSES:
            every = 1 << max(WORK_BETWEEN_PAUSES // work, 1).bit_length() - 1
            count = code.load(self._element(scan.counter), torch.int64)
            self._branch(code.compare("ne", code.binary("and", count, every - 1), 0), f"{head}.count")
            self._pause(None)
        code.lines.append(f"br label %{head}.count")
        code.start_block(f"{head}.count")
        counter = self._element(scan.counter)
        count = code.load(counter, torch.int64)
        code.store(count + step, counter)
        code.lines.append(f"br {code.compare('eq', count, last)}, label %{head}.end, label %{head}")
        code.start_block(f"{head}.end")
        if outermost:
            self.stop_label = ""
