"""Stands in for one recorded call: puts arguments into its program, and results and gradients back into Python."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.replay.graph import Buffer, Node, Scan
from canter.replay.program import Program
from canter.replay.record import Recording
from canter.replay.tree import map_leaves


def as_tensor(array: np.ndarray) -> Tensor:
    """A contiguous tensor on the array's own memory, where PyTorch allows that."""
    return torch.from_numpy(np.require(array, requirements=["C", "A", "W", "E"]))


def _passes(nodes: Sequence[Node]) -> int:
    """About how many times one run does the work that was recorded."""
    scans = [node for node in nodes if isinstance(node, Scan)]
    return max([1, *(scan.length * _passes(scan.body) for scan in scans)])


class _Gradient:
    """The memory that a program writes one parameter's gradient to."""

    def __init__(self, parameter: Tensor, tensor: Tensor | None, recording: Recording) -> None:
        self.parameter, self.tensor = parameter, None if tensor is None else tensor.detach()
        self.buffer = Buffer(0) if tensor is None else recording.view(tensor).buffer
        self.alone: tuple[int, int] | None = None

    def _holders(self) -> tuple[int, int]:
        assert self.buffer.storage is not None
        return sys.getrefcount(self.tensor), torch._C._storage_Use_Count(self.buffer.storage._cdata)

    def reclaim(self, program: Program) -> None:
        """Leaves the last gradient to a user who has kept it, as PyTorch's new tensor for each one would."""
        self.parameter.grad = None
        if self.tensor is not None and self._holders() != self.alone:
            self.tensor = self.tensor.clone()
            program.bind(self.buffer, self.tensor.untyped_storage())
            self.alone = self._holders()


class Replayer:
    def __init__(self, recording: Recording, result: Any) -> None:
        reach = recording.inspector.reach
        self.guards = reach.guards
        if not reach.depends_on_autograd:
            self.guards.ignore_autograd()
        self.passes = _passes(recording.graph.nodes)
        self.program = program = Program(recording.graph)
        self._gradients = [_Gradient(*pair, recording) for pair in recording.gradients.items()]
        self._scratch = list(dict.fromkeys(values for values, _ in recording.scratch_written))
        written = {buffer.storage._cdata for buffer in recording.written if buffer.storage is not None}
        self._weights = [t for t in reach.tensors if t.requires_grad and t.untyped_storage()._cdata in written]
        self._bound = [target.buffer for target in program.inputs if not isinstance(target, np.ndarray)]
        outputs = iter(program.outputs)
        self._result = map_leaves(lambda leaf: next(outputs) if isinstance(leaf, Tensor) else leaf, result)
        self._is_flat = type(result) is tuple and all(isinstance(leaf, Tensor) for leaf in result)

    def __call__(self, arrays: Sequence[np.ndarray]) -> Any:
        program = self.program
        for target, array in zip(program.inputs, arrays):
            if isinstance(target, np.ndarray):
                target[...] = array
            else:
                program.bind(target.buffer, as_tensor(array).untyped_storage())
        for values in self._scratch:
            values.__dict__.clear()
        if self._bound or self._gradients or self._weights:
            self._run_with_effects()
        else:
            program.run()
        if self._is_flat:
            return tuple([output.copy() for output in program.outputs])
        return map_leaves(lambda leaf: leaf.copy() if type(leaf) is np.ndarray else leaf, self._result)

    def _run_with_effects(self) -> None:
        for gradient in self._gradients:
            gradient.reclaim(self.program)
        try:
            self.program.run()
        finally:
            for gradient in self._gradients:
                gradient.parameter.grad = gradient.tensor
            for buffer in self._bound:
                self.program.bind(buffer, None)
            torch.autograd.graph.increment_version(self._weights)  # so that autograd notices, as it would eagerly

    def describe(self) -> str:
        calls = ", ".join(f"{name.removeprefix('aten.')} x{count}" for name, count in self.program.aten_calls.items())
        return f"{self.program.kernel_count} native kernels" + (f"; ATen runs {calls}" if calls else "")
