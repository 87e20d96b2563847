"""A compiled graph with its memory, ready to run."""

from __future__ import annotations

import ctypes
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.replay import jit
from canter.replay.compiler import compile_graph
from canter.replay.graph import Buffer, Call, Draw, Graph, Place, View
from canter.replay.target import Target


class Program:
    """Works in place on the memory of the graph's outside buffers. One thread at a time may use it."""

    def __init__(self, graph: Graph, target: Target | None = None) -> None:
        compiled = compile_graph(graph, target or jit.host_target())
        self._code, self._layout, pauses, self._failures, self.kernel_count, self.was_cached = compiled
        self._run = self._code.run
        self.aten_calls = Counter(str(work.operator.overloadpacket) for work in pauses if isinstance(work, Call))

        self.nbytes = self._layout.nbytes
        self._arena = torch.empty(self._layout.nbytes + 1, dtype=torch.uint8, device="cpu").untyped_storage()
        self._table = np.zeros(len(self._layout.slots) + 1, np.uint64)
        self._table_address = ctypes.c_void_p(self._table.ctypes.data)
        self._table[0] = self._arena.data_ptr()
        self._calls: dict[Buffer, list[_AtenCall]] = {}
        self._pauses = [self._prepare(work) for work in pauses]
        self._draws = [self._prepare(draw) for draw in graph.draws]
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
        call = _AtenCall(work, self.tensor)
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

    def run(self) -> None:
        for draw in self._draws:
            draw()
        status = self._run(self._table_address, 0)
        while status > 0:
            self._pauses[status - 1]()
            status = self._run(self._table_address, status)
        if status:
            error, message = self._failures[-status - 1]
            raise error(message)


class _AtenCall:
    """An operator without a native form, on tensors that alias the program's memory."""

    def __init__(self, call: Call, tensor: Callable[[View], Tensor]) -> None:
        self._call, self._tensor = call, tensor
        self.operands: tuple[list[Any], dict[str, Any], list[Tensor | None]] | None = None

    def _real(self, value: Any) -> Any:
        if isinstance(value, View):
            return self._tensor(value)
        return [self._real(item) for item in value] if type(value) is list else value

    def __call__(self) -> None:
        call = self._call
        if self.operands is None:
            with torch.inference_mode(False):
                kwargs = {name: self._real(value) for name, value in call.kwargs.items()}
                self.operands = self._real(list(call.args)), kwargs, self._real(call.results)
        args, kwargs, targets = self.operands
        with torch.set_grad_enabled(call.grad_enabled):  # recurrent kernels keep a workspace only when it is on
            returned = call.operator(*args, **kwargs)
        for target, result in zip(targets, flatten_results(returned)):
            if target is not None:
                target.copy_(result)


def flatten_results(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in flatten_results(item)]
    return [returned]
