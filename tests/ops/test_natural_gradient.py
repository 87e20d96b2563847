import numpy as np
import pytest
import torch

from canter import replay
from canter.ops.natural_gradient import conjugate_gradient_solver, flat_grad, gauss_newton, join


def solve(matrix, target):
    return conjugate_gradient_solver(lambda vector: matrix @ vector, target, max_iter=30)


@pytest.mark.parametrize("backend", ["replay", "eager"])
def test_conjugate_gradient_solves_and_then_stops(backend):
    step = replay.Runtime(backend).step("solve", solve, noise=replay.Noise(0))
    root, target = np.random.default_rng(0).normal(size=(5, 5)), np.arange(5.0)
    for matrix in (root @ root.T + np.eye(5), np.eye(5)):  # going on with the identity would divide zero by zero
        np.testing.assert_allclose(step(matrix, target), np.linalg.solve(matrix, target), atol=1e-5)


def test_flat_grad_leaves_out_what_is_unused_and_can_be_differentiated():
    a, unused, b = (torch.tensor(values, requires_grad=True) for values in ([[1.0, 2.0]], [0.0], 3.0))
    gradient = flat_grad((a**3).sum() + 2 * b, [a, unused, b], create_graph=True, retain_graph=True)
    assert gradient.tolist() == [3, 12, 2]
    assert flat_grad(gradient.sum(), [a]).tolist() == [6, 12]


def test_gauss_newton_equals_the_product_with_an_explicit_jacobian():
    torch.manual_seed(0)
    inputs, weights, vector = torch.randn(4, 3), torch.rand(4, 2), torch.randn(8)
    parameters = torch.randn(3, 2, requires_grad=True), torch.randn(2, requires_grad=True)

    def network(matrix, bias):
        return (inputs @ matrix + bias).tanh()

    jacobian = torch.cat([part.reshape(8, -1) for part in torch.func.jacrev(network, (0, 1))(*parameters)], dim=1)
    expected = jacobian.T @ (join([weights]) * (jacobian @ vector))
    torch.testing.assert_close(gauss_newton([network(*parameters)], [weights], parameters)(vector), expected)
