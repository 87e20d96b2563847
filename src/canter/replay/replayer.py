"""Stands in for one recorded call: puts arguments into its program, and results and gradients back into Python."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter.replay.calling import Matcher, make_caller
from canter.replay.current import current
from canter.replay.graph import Buffer, Node, Scan, View
from canter.replay.memory import ALIGNMENT
from canter.replay.program import Program
from canter.replay.record import Recording
from canter.replay.tree import map_leaves

_grad_of = operator.attrgetter("grad")


def aligned(tensor: Tensor) -> Tensor:
    """It or a copy. How a library's matrix product rounds depends on alignment, which NumPy leaves to chance."""
    return tensor.clone() if tensor.is_floating_point() and tensor.data_ptr() % ALIGNMENT else tensor


def as_tensor(array: np.ndarray, *, copy: bool = False, for_aten: bool = True) -> Tensor:
    """A contiguous tensor: unless `copy`, on the array's own memory where that is possible and changes no result."""
    is_plain = array.flags.carray and type(array) is np.ndarray
    if copy and for_aten and is_plain:
        return torch.from_numpy(array).clone()
    if copy or not is_plain:
        array = np.array(array, order="C")
    return aligned(torch.from_numpy(array)) if for_aten else torch.from_numpy(array)


def _passes(nodes: Sequence[Node]) -> int:
    """About how many times one run does the work that was recorded."""
    scans = [node for node in nodes if isinstance(node, Scan)]
    return max([1, *(scan.length * _passes(scan.body) for scan in scans)])


class _Borrower(NamedTuple):
    """Assigning an array to this, as to a small input, has the program read it where it lies."""

    program: Program
    buffer: Buffer

    def __setitem__(self, _: Any, array: np.ndarray) -> None:
        tensor = as_tensor(array, for_aten=self.program.gives_to_aten(self.buffer))
        self.program.bind(self.buffer, tensor.untyped_storage())


class _Gradients:
    """The tensors that a program writes gradients to, and that are the parameters' `.grad` between runs.

    Eager PyTorch makes a new tensor for each gradient, so a user may keep the old one. Here the same tensors serve
    again, but only while nobody else holds them, or a view of them.
    """

    def __init__(self, recording: Recording) -> None:
        self._parameters = list(recording.gradients)
        self._grads = [None if grad is None else grad.detach() for grad in recording.gradients.values()]
        self._buffers = {n: recording.view(grad).buffer for n, grad in enumerate(self._grads) if grad is not None}
        self._may_stop = recording.stops > 0
        self._tensors: list[Tensor] = []
        self._storages: list[int] = []
        self._holders_when_alone: list[int] | None = None

    def _holders(self) -> list[int]:
        """How many hold each tensor and its memory, and where that is: `share_memory_` moves it."""
        tensors, count_users = self._tensors, torch._C._storage_Use_Count
        return [*map(sys.getrefcount, tensors), *map(count_users, self._storages), *map(Tensor.data_ptr, tensors)]

    def prepare(self, program: Program) -> None:
        displaced = []
        if not all(map(operator.is_, map(_grad_of, self._parameters), self._grads)):
            if self._may_stop:
                displaced = [None if p.grad is mine else p.grad for p, mine in zip(self._parameters, self._grads)]
            self._publish()
        if self._holders() != self._holders_when_alone:
            self._renew(program)
            self._publish()
            self._holders_when_alone = self._holders()
        for old, mine in zip(displaced, self._grads):  # a run that stops before its backward pass leaves the values
            if old is not None and mine is not None and old.layout == torch.strided:
                mine.copy_(old.detach())

    def _renew(self, program: Program) -> None:
        self._grads = [None if grad is None else grad.clone() for grad in self._grads]
        self._tensors = [grad for grad in self._grads if grad is not None]
        self._storages = [tensor.untyped_storage()._cdata for tensor in self._tensors]
        for buffer, tensor in zip(self._buffers.values(), self._tensors):
            program.bind(buffer, tensor.untyped_storage())

    def _publish(self) -> None:
        for parameter, grad in zip(self._parameters, self._grads):
            parameter.grad = grad


class _Effects:
    """Runs a program that changes more than its results, or that borrows inputs."""

    def __init__(
        self, program: Program, gradients: _Gradients | None, weights: list[Tensor], bound: list[Buffer]
    ) -> None:
        self._program, self._gradients, self._weights, self._bound = program, gradients, weights, bound

    def run(self) -> None:
        turn = current.seal, id(self)  # two programs of one step may take turns at the same `.grad`
        if turn[0] is None or turn != current.last_with_effects:
            self._prepare()
            current.last_with_effects = turn
        try:
            self._program.run()
        finally:
            for buffer in self._bound:
                self._program.bind(buffer, None)

    def _prepare(self) -> None:
        if self._gradients:
            self._gradients.prepare(self._program)
        torch.autograd.graph.increment_version(self._weights)  # so that autograd notices, as it would eagerly


class Replayer:
    def __init__(self, recording: Recording, result: Any, program: Any = None) -> None:
        """`program` stands in for the CPU's. It needs only `inputs`, `outputs`, `run`, `bind`, `key` and `nbytes`."""
        reach = recording.inspector.reach
        self.guards = reach.guards
        self.guards.are_of_user_code = recording.inspector.last_user_site is not None
        if not reach.depends_on_autograd:
            self.guards.ignore_autograd()
        self.passes = _passes(recording.graph.nodes)
        self.program = program = program or Program(recording.graph)
        gradients = _Gradients(recording) if recording.gradients else None
        scratch = list(dict.fromkeys(values for values, _ in recording.scratch_written))
        written = {buffer.storage._cdata for buffer in recording.written if buffer.storage is not None}
        weights = [t for t in reach.tensors if t.requires_grad and t.untyped_storage()._cdata in written]
        inputs = [_Borrower(program, x.buffer) if isinstance(x, View) else x for x in program.inputs]
        bound = [target.buffer for target in inputs if isinstance(target, _Borrower)]
        outputs = iter(program.outputs)
        result = map_leaves(lambda leaf: next(outputs) if isinstance(leaf, Tensor) else leaf, result)
        run = _Effects(program, gradients, weights, bound).run if bound or gradients or weights else program.run
        self.call: Callable[..., Any] = make_caller(inputs, scratch, run, result)
        """Takes the arrays that are among the step's arguments."""
        self.match: Matcher | None = None
        """Finds them there. A step makes it once the program has been of use for a second time."""

    def describe(self) -> str:
        calls = ", ".join(f"{name.removeprefix('aten.')} x{count}" for name, count in self.program.aten_calls.items())
        return f"{self.program.kernel_count} native kernels" + (f"; ATen runs {calls}" if calls else "")
