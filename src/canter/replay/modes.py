"""PyTorch's two hooks for seeing what a function does, as the recorder uses them."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from canter.replay.graph import Failure, Require
from canter.replay.tree import leaves_of

if TYPE_CHECKING:
    from canter.replay.record import Recording

_VALIDATION_FILE = os.path.join(os.path.dirname(torch.distributions.__file__), "distribution.py")
_VALUE_READS = {"__float__", "__int__", "__index__", "__complex__", "__array__", "__dlpack__", "__repr__", "__format__"}
_VALUE_READS |= {"tolist", "numpy", "item"}
_FROM_NUMBERS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_OUTER_FLAGS = vars(TorchDispatchMode())
"""A mode sets flags for the whole process, and stacks up their old values. With one set of stacks for all threads,
the last to finish puts back what the first found."""


class OperatorMode(TorchDispatchMode):
    """Sees every ATen operator, those of the backward pass included."""

    def __init__(self, recording: Recording) -> None:
        vars(self).update(_OUTER_FLAGS)
        self._recording = recording

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the wrapper that this asks for would import TorchDynamo, which takes over a second

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if recording.busy or recording.refusal is not None:
            if recording.finishes_eagerly:
                recording.signals.deliver()
            return operator(*args, **kwargs)
        with recording.paused():
            if operator is torch.ops.aten._local_scalar_dense.default and (failure := _validation(sys._getframe())):
                with recording.inspecting():
                    recording.add(Require(recording.view(args[0]), failure))
                if not operator(*args):
                    raise failure.error(failure.message)
                return True
            if operator.namespace == "profiler":
                return operator(*args, **kwargs)
            return recording.record_operator(operator, args, kwargs)


def _validation(frame: FrameType | None) -> Failure | None:
    """If `torch.distributions` is asking whether an argument is valid, what it would raise."""
    while frame is not None and frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__", "inner", "_fn"):
        frame = frame.f_back
    if frame is None or frame.f_code.co_filename != _VALIDATION_FILE:
        return None
    variables = frame.f_locals
    name = type(variables["self"]).__name__
    if "param" in variables:
        subject = f"parameter {variables['param']} of distribution {name} to satisfy the constraint"
        return Failure(ValueError, f"Expected {subject} {variables['constraint']!r}, but found invalid values")
    subject = f"value argument to be within the support ({variables.get('support')!r}) of the distribution {name}"
    return Failure(ValueError, f"Expected {subject}, but found invalid values")


class ValueReadMode(TorchFunctionMode):
    """Sees the ways of taking a tensor's value that never reach the dispatcher."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self._recording = recording

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs = self._recording, kwargs or {}
        if not recording.busy and recording.refusal is None:
            name = getattr(function, "__name__", "")
            if name in _VALUE_READS or (name in _FROM_NUMBERS and _lists_tensors([*args, *kwargs.values()])):
                recording.refuse(f"takes a tensor's value with {name}")
            elif name == "backward" and not recording.in_backward:
                recording.refuse("calls backward() itself")
            elif name == "one_hot" and (classes := [*args[1:], kwargs.get("num_classes", -1)][0]) > 0 and args:
                return _one_hot(recording, args[0], classes)
        return function(*args, **kwargs)


def _lists_tensors(args: list[Any]) -> bool:
    return any(isinstance(leaf, Tensor) for arg in args if isinstance(arg, list | tuple) for leaf in leaves_of(arg))


def _one_hot(recording: Recording, indices: Tensor, classes: int) -> Tensor:
    """PyTorch's own takes the smallest and largest index into Python to check them."""
    with recording.paused():
        torch.nn.functional.one_hot(indices, classes)
    failure = Failure(RuntimeError, "Class values must be non-negative and smaller than num_classes.")
    valid = (indices >= 0) & (indices < classes)
    with recording.inspecting():
        recording.add(Require(recording.view(valid), failure))
    return (indices.unsqueeze(-1) == torch.arange(classes, device=indices.device)).long()
