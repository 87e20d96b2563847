"""Calls into ATen between a program's native segments."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from canter.replay.graph import Call, View


def with_grad_mode(enabled: bool, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """`torch.set_grad_enabled` would leave the mode changed if Ctrl-C came as its `with` block began or ended."""
    before = torch.is_grad_enabled()
    try:
        torch._C._set_grad_enabled(enabled)
        return function(*args, **kwargs)
    finally:
        torch._C._set_grad_enabled(before)


class AtenCall:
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
            with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
                kwargs = {name: self._real(value) for name, value in call.kwargs.items()}
                self.operands = self._real(list(call.args)), kwargs, self._real(call.results)
        args, kwargs, targets = self.operands
        # Recurrent kernels keep a workspace only when gradients are on.
        returned = with_grad_mode(call.grad_enabled, call.operator, *args, **kwargs)
        for target, result in zip(targets, flatten_results(returned)):
            if target is not None:
                target.copy_(result)


def flatten_results(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in flatten_results(item)]
    return [returned]
