"""The names of sb3-contrib's `common.maskable.distributions`."""

from canter.nets.distributions.discrete import MaskableCategorical
from canter.nets.distributions.maskable import (
    MaskableBernoulliDistribution,
    MaskableCategoricalDistribution,
    MaskableDistribution,
    MaskableMultiCategoricalDistribution,
    MaybeMasks,
    make_masked_proba_distribution,
)

__all__ = [
    "MaskableBernoulliDistribution",
    "MaskableCategorical",
    "MaskableCategoricalDistribution",
    "MaskableDistribution",
    "MaskableMultiCategoricalDistribution",
    "MaybeMasks",
    "make_masked_proba_distribution",
]
