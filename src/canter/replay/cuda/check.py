"""A new graph has to give what an eager step does, from the same state, before it is used."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.replay.cuda.driver import kernel_settings
from canter.replay.cuda.operators import Snapshot
from canter.replay.cuda.program import GraphProgram
from canter.replay.cuda.recording import DeviceRecording
from canter.replay.graph import Draw, every_node
from canter.replay.record import Refusal
from canter.replay.replayer import Replayer
from canter.replay.tree import leaves_of

TOLERANCE = 1e-3
"""Of a result's norm, or of the norm of the change to a tensor. TF32 keeps ten bits, and so rounds by half of this."""
DRIFT = 0.1
"""The same, on average over all tensors, for a step that amplifies rounding, as hundreds of Adam steps do."""
SPREAD = 4
"""How much further than the same kernels are from themselves a graph may be. Some add up in any order."""


class _Trials:
    """Runs a step in several ways, and undoes each."""

    def __init__(self, recording: DeviceRecording, inputs: Sequence[Any]) -> None:
        nodes = list(every_node([*recording.graph.draws, *recording.graph.nodes]))
        written = {buffer.storage._cdata: buffer.storage for buffer in recording.written if buffer.storage is not None}
        self._tensors = [t for t in recording.inspector.reach.tensors if t.untyped_storage()._cdata in written]
        self._grads = {parameter: parameter.grad for parameter in recording.gradients}
        draws = [node for node in nodes if isinstance(node, Draw)]
        self._generators = {source: source.state for source in (draw.noise.generator.bit_generator for draw in draws)}
        changed = {buffer for node in nodes for buffer in node.writes()}
        for view, given in zip(recording.graph.inputs, inputs):
            if isinstance(given, Tensor) and view.buffer in changed:  # an eager step works on the caller's own
                written[given.untyped_storage()._cdata] = given.untyped_storage()
        self._undo = [Snapshot(written.values()).put_back, recording.generator_undo()]
        self._start = [*map(_on_host, self._tensors)]

    def outcome(self, run: Callable[[], Any]) -> list[Tensor]:
        """The changed tensors, the gradients and the results."""
        try:
            results = [torch.from_numpy(leaf) for leaf in leaves_of(run()) if isinstance(leaf, np.ndarray)]
            grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in self._grads]
            return [*map(_on_host, [*self._tensors, *grads, *results])]
        finally:
            for undo in self._undo:
                undo()
            for parameter, grad in self._grads.items():
                parameter.grad = grad
            for source, state in self._generators.items():
                source.state = state

    def errors(self, found: list[Tensor], expected: list[Tensor]) -> list[float]:
        if [tensor.shape for tensor in found] != [tensor.shape for tensor in expected]:
            return [math.inf]
        starts = [*self._start, *map(torch.zeros_like, expected[len(self._start) :])]
        return [*map(_error, found, expected, starts)] or [0.0]


def _on_host(tensor: Tensor) -> Tensor:
    copy = tensor.detach().to("cpu", copy=True)
    return torch.view_as_real(copy) if copy.is_complex() else copy


def _error(found: Tensor, expected: Tensor, start: Tensor) -> float:
    found, expected, start = found.double(), expected.double(), start.double()
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    if is_same.all():
        return 0.0
    change, size = (float(part.nan_to_num(0, 0, 0).norm()) for part in (expected - start, expected))
    error = float((found - expected).masked_fill(is_same, 0).norm())
    scale = change + TOLERANCE * size  # a small change is only as precise as the number that it is made to
    return error / scale if scale and not math.isnan(error) else math.inf


def checked_replayer(
    recording: DeviceRecording, result: Any, inputs: Sequence[Any], run_eagerly: Callable[[], Any]
) -> Replayer | None:
    """Leaves tensors and generators as they were. None comes with `recording.refusal`, unless the eager step raises."""
    guards = recording.inspector.reach.guards
    try:
        trials = _Trials(recording, inputs)
    except torch.OutOfMemoryError:
        recording.refusal = Refusal("the device has too little memory to check its CUDA graph")
        return None
    try:
        expected = trials.outcome(run_eagerly)
    except Exception:
        guards.roll_back()
        return None
    if change := guards.first_change():
        guards.roll_back()
        recording.refusal = Refusal(f"it changes Python state ({change[1]}) when it runs eagerly", may_pass=True)
        return None
    try:
        program = GraphProgram(recording.graph, recording.driver, [isinstance(each, Tensor) for each in inputs])
        replayer = Replayer(recording, result, program)
        difference = _difference(trials, program, lambda: replayer.call(*inputs), expected)
    except Exception as error:
        detail = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        recording.refusal = Refusal(f"its CUDA graph could not be captured and run ({detail})")
        return None
    if difference is not None:
        recording.refusal = Refusal(f"its CUDA graph differs from an eager step, by {difference:.2%}")
        return None
    guards.result(kernel_settings)
    return replayer


def _difference(trials: _Trials, program: GraphProgram, run: Callable[[], Any], expected: list[Tensor]) -> float | None:
    """The largest error, unless rounding explains it."""
    found = trials.outcome(run)
    errors = trials.errors(found, expected)
    if max(errors) <= TOLERANCE:
        return None
    if _mean(errors) > DRIFT:
        return max(errors)
    # Eager optimizers and recurrent layers take other kernels. The graph's own, launched one by one, round as it does.
    program.is_stepwise = True
    first, second = trials.outcome(run), trials.outcome(run)
    program.is_stepwise = False
    spreads = trials.errors(second, first)
    least = max(TOLERANCE, SPREAD * _mean(spreads))  # two runs often agree on a small tensor by chance
    pairs = zip(trials.errors(found, first), spreads)
    return None if all(error <= max(least, SPREAD * spread) for error, spread in pairs) else max(errors)


def _mean(errors: list[float]) -> float:
    return sum(min(error, 1) for error in errors) / len(errors)
