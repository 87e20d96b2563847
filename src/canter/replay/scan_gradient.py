"""The gradient of a recorded scan: a second scan, the other way, that runs the body again on the carries it saved."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from canter.replay.control import Body, _tensors, _with_tensors, scan

if TYPE_CHECKING:
    from canter.replay.record import Recording


def differentiable_scan(
    recording: Recording, body: Body, carry: Any, xs: Any, reverse: bool, parameters: Sequence[Tensor]
) -> tuple[Any, Any]:
    recording.ahead = True  # running the body twice is not what eager code does, so a refusal has to start again
    carry_count, x_count = len(_tensors(carry)), len(_tensors(xs))
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    structure = []

    def flat_body(state: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        effects = recording.effects + recording.stops
        following, y = body(_with_tensors(carry, state), _with_tensors(xs, x))
        if recording.effects + recording.stops > effects:
            recording.refuse("needs the gradient of a scan whose body is random, may stop, or changes a tensor")
        structure.append(y)
        return _tensors(following), _tensors(y)

    def forward_step(state: list[Tensor], x: list[Tensor]) -> tuple[Any, Any]:
        following, y = flat_body(state, x)
        return following, (state, y)

    def backward_step(totals: Any, item: Any) -> tuple[Any, Any]:
        (carry_grads, parameter_grads), (state, x, y_grads) = totals, item
        with torch.enable_grad():
            inputs = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in (*state, *x)]
            following, y = flat_body(inputs[:carry_count], inputs[carry_count:])
        pairs = [(out, grad) for out, grad in zip(following + y, carry_grads + y_grads) if out.requires_grad]
        outputs, wanted = [out for out, _ in pairs], [tensor for tensor in inputs + trainable if tensor.requires_grad]
        if _reaches_other_leaves(outputs, wanted):
            recording.refuse("needs gradients from a scan for tensors that are not among its `parameters`")
        found = iter(torch.autograd.grad(outputs, wanted, [grad for _, grad in pairs], materialize_grads=True))
        grads = [next(found) if tensor.requires_grad else torch.zeros_like(tensor) for tensor in inputs + trainable]
        sums = [total + grad.detach() for total, grad in zip(parameter_grads, grads[len(inputs) :])]
        grads = [grad.detach() for grad in grads]
        return (grads[:carry_count], sums), grads[carry_count : len(inputs)]

    class Scan(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
            start, sequences = list(tensors[:carry_count]), list(tensors[carry_count : carry_count + x_count])
            final, (states, ys) = scan(forward_step, start, sequences, reverse=reverse)
            ctx.save_for_backward(*states, *sequences)
            return (*final, *ys)

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
            saved = list(ctx.saved_tensors)
            totals = list(grads[:carry_count]), [torch.zeros_like(parameter) for parameter in trainable]
            items = saved[:carry_count], saved[carry_count:], list(grads[carry_count:])
            results = _tensors(scan(backward_step, totals, items, reverse=not reverse))
            ordered = results[:carry_count] + results[carry_count + len(trainable) :]
            ordered += results[carry_count : carry_count + len(trainable)]
            return tuple(grad if needed else None for grad, needed in zip(ordered, ctx.needs_input_grad))

    results = Scan.apply(*_tensors(carry), *_tensors(xs), *trainable)
    return _with_tensors(carry, results[:carry_count]), _with_tensors(structure[0], results[carry_count:])


def _reaches_other_leaves(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    seen = {tensor.grad_fn for tensor in inputs} | {None}
    leaves, pending = {id(tensor) for tensor in inputs}, [tensor.grad_fn for tensor in outputs]
    while pending:
        node: Any = pending.pop()
        if node not in seen:
            seen.add(node)
            if hasattr(node, "variable") and id(node.variable) not in leaves:
                return True
            pending += [following for following, _ in node.next_functions]
    return False
