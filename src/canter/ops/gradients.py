"""From a loss to the gradients that an optimizer consumes."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import replay


@replay.trusted
def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    replay.watch(vars(optimizer), "param_groups", deep=False)
    for group in optimizer.param_groups:
        replay.watch(group, "params")
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


@replay.trusted
def clipped_backward(loss: Tensor, optimizer: Optimizer, max_norm: Tensor | None) -> None:
    """Sets `.grad` on the optimizer's parameters, scaled down if need be to a joint norm of `max_norm`."""
    parameters = parameters_of(optimizer)
    replay.backward(loss, parameters)
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    if gradients and max_norm is not None:
        with torch.no_grad():
            norm = torch.linalg.vector_norm(torch.stack([torch.linalg.vector_norm(grad) for grad in gradients]))
            scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
            for gradient in gradients:
                gradient.mul_(scale)
