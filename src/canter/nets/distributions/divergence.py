"""How far one action distribution is from another."""

import torch
from torch import Tensor

from canter.nets.distributions.base import Distribution
from canter.nets.distributions.composite import CompositeDistribution
from canter.nets.distributions.discrete import CategoricalDistribution, MultiCategoricalDistribution
from canter.nets.distributions.given import GivenDistribution, per_row


def _support(family: Distribution) -> object:
    if isinstance(family, MultiCategoricalDistribution):
        return family.action_dims, family.start
    if isinstance(family, CompositeDistribution):
        return family.action_dims
    return family.start if isinstance(family, CategoricalDistribution) else None


def kl_divergence(dist_true: Distribution, dist_pred: Distribution) -> Tensor:
    """KL(dist_true || dist_pred): `[batch, action_dim]` for Gaussians and Bernoullis, `[batch]` for the others."""
    if type(dist_true) is not type(dist_pred):
        names = f"{type(dist_true).__name__} and {type(dist_pred).__name__}"
        raise AssertionError(f"The two distributions should be the same type, not {names}.")
    if _support(dist_true) != _support(dist_pred):
        raise AssertionError("The two distributions must have the same input space.")
    p, q = dist_true.distribution, dist_pred.distribution
    if isinstance(dist_true, GivenDistribution):
        return per_row(torch.distributions.kl_divergence(p, q))
    if isinstance(dist_true, CompositeDistribution):
        terms = [kl_divergence(*pair) for pair in zip(p, q)]
    elif isinstance(dist_true, MultiCategoricalDistribution):
        terms = [torch.distributions.kl_divergence(*pair) for pair in zip(p, q)]
    else:
        return torch.distributions.kl_divergence(p, q)
    return torch.column_stack(terms).sum(dim=1)
