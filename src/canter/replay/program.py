"""A compiled graph with its memory, ready to run."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from canter.replay import jit
from canter.replay.aten import AtenCall
from canter.replay.compiler import compile_graph
from canter.replay.graph import Buffer, Call, Draw, Graph, Place, View
from canter.replay.memory import Slot
from canter.replay.pool import Membership
from canter.replay.target import Target

ATEN_GRAIN = 1 << 15
"""Elements from which ATen gives an operator to several threads."""
_START = ctypes.c_int32(0)  # converting a Python number adds a third to the call


def _wakes_openmp(call: Call) -> bool:
    operands = [*call.args, *call.kwargs.values(), *call.results]
    is_large = any(isinstance(operand, View) and operand.size >= ATEN_GRAIN for operand in operands)
    return is_large or "convolution" in str(call.operator)


class Program:
    """Works in place on the memory of the graph's outside buffers. One thread at a time may use it."""

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        compiled = compile_graph(graph, target or jit.host_target())
        self._code, self._layout, pauses, self._failures, self.kernel_count, self.was_cached, self.key = compiled
        self._run = self._code.run
        self.aten_calls = Counter(str(work.operator.overloadpacket) for work in pauses if isinstance(work, Call))

        self.nbytes = self._layout.nbytes
        self._arena = torch.empty(self._layout.nbytes + 1, dtype=torch.uint8, device="cpu").untyped_storage()
        self._table = np.zeros(len(Slot) + len(self._layout.slots), np.uint64)
        self._table_address = ctypes.c_void_p(self._table.ctypes.data)
        self._table[Slot.ARENA] = self._arena.data_ptr()
        self._calls: dict[Buffer, list[AtenCall]] = {}
        self._pauses = [self._prepare(work) for work in pauses]
        self._preludes = [self._prepare(draw) for draw in graph.draws]
        self.most_threads = self._code.most_threads
        if self.most_threads > 1:
            beside_openmp = any(isinstance(work, Call) and _wakes_openmp(work) for work in pauses)
            self._preludes.append(Membership(self._table, self.most_threads, beside_openmp))
        for buffer in self._layout.slots:
            if buffer.storage is not None:
                self.bind(buffer, buffer.storage)
        self.inputs = [self._array(view) if view.buffer.place is Place.PINNED else view for view in graph.inputs]
        """An array to copy each small input into, or the view whose buffer a large one has to be bound to."""
        self.outputs = [self._array(view) for view in graph.outputs]

    def tensor(self, view: View) -> Tensor:
        storage = view.buffer.storage
        if view.buffer.place is not Place.OUTSIDE:
            start = self._layout.offsets[view.buffer]
            storage = self._arena[start : start + view.buffer.nbytes]  # some operators address the whole storage
        assert storage is not None
        return torch.empty(0, dtype=view.dtype, device="cpu").set_(storage, view.offset, view.shape, view.strides)

    def _array(self, view: View) -> np.ndarray:
        return self.tensor(view).numpy()

    def _prepare(self, work: Call | Draw | None) -> Callable[[], object]:
        if work is None:
            return tuple
        if isinstance(work, Draw):
            return work.noise.filler(work.kind, self._array(work.target))
        call = AtenCall(work, self.tensor)
        for buffer in work.reads():
            self._calls.setdefault(buffer, []).append(call)
        return call

    def bind(self, buffer: Buffer, storage: torch.UntypedStorage | None) -> None:
        """Points an outside buffer at other memory, or lets go of it."""
        buffer.storage = storage
        if buffer in self._layout.slots:
            self._table[self._layout.slots[buffer]] = 0 if storage is None else storage.data_ptr()
        for call in self._calls.get(buffer, ()):
            call.operands = None

    def gives_to_aten(self, buffer: Buffer) -> bool:
        return buffer in self._calls

    def run(self) -> None:
        for prelude in self._preludes:
            prelude()
        status = self._run(self._table_address, _START)
        while status > 0:
            self._pauses[status - 1]()
            status = self._run(self._table_address, status)
        if status:
            error, message = self._failures[-status - 1]
            raise error(message)
