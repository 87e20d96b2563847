"""From a loss to the gradients that an optimizer consumes."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import replay
from canter.distributed.tensors import average_gradients

NORM_SLACK = 1e-6
"""What PyTorch adds to a gradient's norm before it divides the limit by it. TensorFlow adds nothing."""


class BadLossError(ValueError):
    """A loss or its gradient is not finite, and its optimizer has not stepped."""


def is_invalid_distribution(error: Exception) -> bool:
    """Whether `torch.distributions` has refused its parameters, as it does when a network puts out NaN."""
    return str(error).startswith("Expected parameter ")


@replay.trusted
def require_finite(loss: Tensor, name: str, terms: Sequence[tuple[str, Tensor]] = ()) -> None:
    """Raises `BadLossError` unless `loss` is finite. It names the first of its `terms` that is not, if there is one."""
    if not replay.is_recording() and math.isfinite(loss.item()):
        return
    settled = loss.detach().abs() < math.inf
    for term, value in terms:  # a program may run its checks in any order, so at most one of these fails
        is_finite = value.detach().abs() < math.inf
        replay.require(settled | is_finite, BadLossError, f"The {term} is not finite")
        settled = settled | ~is_finite
    replay.require(settled, BadLossError, f"The {name} is not finite")


@replay.trusted
def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    replay.watch(vars(optimizer), "param_groups", deep=False)
    for group in optimizer.param_groups:
        replay.watch(group, "params")
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@replay.trusted
def clipped_backward(
    loss: Tensor,
    optimizer: Optimizer,
    max_norm: Tensor | float | None,
    name: str | None = None,
    slack: float = NORM_SLACK,
    shared: bool = False,
) -> None:
    """Sets `.grad` on the optimizer's parameters, scaled down if need be to a joint norm of `max_norm`.

    Given the loss's `name`, raises `BadLossError` unless that norm is finite. One that overflows counts, since the
    squares that Adam and RMSprop keep would too. If `shared`, the gradients are first averaged over the ranks.
    """
    parameters = parameters_of(optimizer)
    replay.backward(loss, parameters)
    if shared:
        average_gradients(parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if not gradients or (max_norm is None and name is None):
        return
    with torch.no_grad():
        dense = [grad.coalesce().values() if grad.is_sparse else grad for grad in gradients]
        is_recording = replay.is_recording()  # eagerly, the operators on lists give the same bits sooner
        norms = [torch.linalg.vector_norm(grad) for grad in dense] if is_recording else torch._foreach_norm(dense)
        norm = torch.linalg.vector_norm(torch.stack(norms))
        if name is not None:
            require_finite(norm, f"{name}'s gradient")
        if max_norm is not None:
            scale = (max_norm / (norm + slack)).clamp(max=1.0)
            if replay.is_recording():
                for gradient in gradients:
                    gradient.mul_(scale)
            else:
                torch._foreach_mul_(gradients, scale)
