"""Distributions over actions: one for each kind of space, and state-dependent exploration."""

from canter.nets.distributions.base import Distribution, sum_independent_dims
from canter.nets.distributions.composite import CompositeDistribution, make_proba_distribution
from canter.nets.distributions.discrete import (
    BernoulliDistribution,
    CategoricalDistribution,
    MultiCategoricalDistribution,
)
from canter.nets.distributions.divergence import kl_divergence
from canter.nets.distributions.gaussian import DiagGaussianDistribution, SquashedDiagGaussianDistribution, TanhBijector
from canter.nets.distributions.given import DistFn, GivenDistribution
from canter.nets.distributions.state_dependent import StateDependentNoiseDistribution

__all__ = [
    "BernoulliDistribution",
    "CategoricalDistribution",
    "CompositeDistribution",
    "DiagGaussianDistribution",
    "DistFn",
    "Distribution",
    "GivenDistribution",
    "MultiCategoricalDistribution",
    "SquashedDiagGaussianDistribution",
    "StateDependentNoiseDistribution",
    "TanhBijector",
    "kl_divergence",
    "make_proba_distribution",
    "sum_independent_dims",
]
