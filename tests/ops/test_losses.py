"""Values worked out by hand."""

import math

import numpy as np
import pytest
import torch
from torch import tensor

from canter.ops.losses import clipped_surrogate, kl_estimate, policy_gradient, value_error
from canter.ops.returns import explained_variance, standardize


def test_the_surrogate_is_clipped_only_where_that_is_worse():
    losses = clipped_surrogate(tensor([0.5, 1, 1.5, 4]), tensor([1.0, -1, 2, -1]), tensor(0.2))
    assert losses.tolist() == pytest.approx([-0.5, 1, -2.4, 4])


def test_the_policy_gradient_loss_weighs_log_probabilities():
    assert policy_gradient(tensor([-1.0, -2]), tensor([3.0, -0.5])).tolist() == [3, -1]


@pytest.mark.parametrize(
    ("clip", "mean", "gradient"), [(None, 0.4575, [-0.25, -0.55, 0.3, 0.05]), (tensor(0.2), 0.3825, [0, 0, 0.3, 0])]
)
def test_a_clipped_value_has_no_gradient(clip, mean, gradient):
    value = tensor([0.5, 0.4, 0.6, -0.5], requires_grad=True)
    loss = value_error(value, tensor([1, 1.5, 0, -0.6]), tensor([0, 1, 0.5, -1]), clip).mean()
    assert loss.item() == pytest.approx(mean)
    assert torch.autograd.grad(loss, value)[0].tolist() == pytest.approx(gradient, abs=1e-6)


def test_the_divergence_estimate():
    ratio = tensor([0.5, 1, 1.5, 1.1])
    assert kl_estimate(ratio, ratio.log()).mean().item() == pytest.approx(0.0730930, abs=1e-6)


def test_standardising_uses_the_sample_deviation_and_spares_a_single_sample():
    assert standardize(tensor([1.0, 3, 5])).tolist() == pytest.approx([-1, 0, 1])
    assert standardize(tensor([7.0])).tolist() == [7]


def test_explained_variance_ignores_an_offset_and_is_undefined_for_a_constant():
    truth = np.array([1.0, 2, 3])
    assert explained_variance(truth + 5, truth) == 1
    assert explained_variance(truth / 2, truth) == pytest.approx(0.75)
    assert math.isnan(explained_variance(truth, np.ones(3)))
