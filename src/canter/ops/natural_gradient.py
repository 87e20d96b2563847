"""Solving with a curvature matrix that is never formed, over all parameters as one vector."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from canter import replay

Product = Callable[[Tensor], Tensor]
"""Multiplies a vector by a matrix."""


def join(parts: Sequence[Tensor]) -> Tensor:
    """Tensors end to end, as a new vector."""
    return torch.cat([part.reshape(-1) for part in parts])


def split_like(vector: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `join`, as views of `vector`."""
    return [piece.view(part.shape) for piece, part in zip(vector.split([part.numel() for part in parts]), parts)]


def flat_grad(
    output: Tensor, parameters: Sequence[Tensor], create_graph: bool = False, retain_graph: bool = False
) -> Tensor:
    """The gradient of a scalar as one vector. Parameters that it does not depend on are left out."""
    gradients = torch.autograd.grad(output, parameters, None, retain_graph, create_graph, allow_unused=True)
    return join([gradient for gradient in gradients if gradient is not None])


def conjugate_gradient_solver(
    matrix_vector_dot_fn: Product,
    b: Tensor,
    max_iter: int = 10,
    residual_tol: float = 1e-10,
    *,
    agreed: Product = lambda same: same,
) -> Tensor:
    """Approaches the `x` with `A x = b`, for a positive definite `A` (Nocedal and Wright 2006, algorithm 5.2).

    The first guess is random and near zero, so that the answer has a direction even where `b` is zero.

    :param matrix_vector_dot_fn: gives `A v` for a vector `v`.
    :param residual_tol: stop once the squared length of `b - A x` is below this.
    :param agreed: makes one value of those of several ranks, which must start alike and stop together.
    """

    def refine(state: tuple[Tensor, ...], _: Tensor) -> tuple[tuple[Tensor, ...], None]:
        guess, miss, direction, error = state
        replay.stop_if(agreed(error) < residual_tol)
        image = matrix_vector_dot_fn(direction)
        distance = error / (direction * image).sum()
        miss = miss - distance * image
        left = miss.square().sum()
        return (guess + distance * direction, miss, miss + left / error * direction, left), None

    start = agreed(1e-4 * replay.draw("normal", b.shape, like=b))
    miss, rounds = b - matrix_vector_dot_fn(start), torch.arange(max_iter, device=b.device)
    return replay.scan(refine, (start, miss, miss, miss.square().sum()), rounds)[0][0]


def gauss_newton(outputs: Sequence[Tensor], weights: Sequence[Tensor], parameters: Sequence[Tensor]) -> Product:
    """Multiplies by `J' W J`, where `J` is the Jacobian of `outputs` and the diagonal of `W` is `weights`."""
    # J' u is linear in u, so its derivative along a vector is J times that vector, whatever u is.
    probes = [torch.zeros_like(output).requires_grad_() for output in outputs]
    pulled_back = torch.autograd.grad(outputs, parameters, probes, create_graph=True)

    def multiply(vector: Tensor) -> Tensor:
        changes = torch.autograd.grad(pulled_back, probes, split_like(vector, parameters), retain_graph=True)
        weighted = [weight * change for weight, change in zip(weights, changes)]
        return join(torch.autograd.grad(outputs, parameters, weighted, retain_graph=True))

    return multiply
