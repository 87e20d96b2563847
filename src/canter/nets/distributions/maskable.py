"""The distributions of sb3-contrib's maskable policies. They differ from the plain ones in shape, and not in maths."""

from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from canter.envs.masks import option_counts
from canter.nets.distributions.base import Distribution
from canter.nets.distributions.composite import make_proba_distribution
from canter.nets.distributions.discrete import (
    CategoricalDistribution,
    MaskableCategorical,
    MultiCategoricalDistribution,
)

MaybeMasks = Tensor | np.ndarray | None


class MaskableDistribution(Distribution):
    """The base of those that are made for masks. Any discrete `Distribution` has `apply_masking`."""


class MaskableCategoricalDistribution(CategoricalDistribution, MaskableDistribution):
    """Takes logits in any shape that divides into rows, and holds a `MaskableCategorical`."""

    _row_wise = True

    def proba_distribution(self, action_logits: Tensor) -> "MaskableCategoricalDistribution":
        self.distribution = MaskableCategorical(logits=action_logits.reshape(-1, self.action_dim))
        return self


class MaskableMultiCategoricalDistribution(MultiCategoricalDistribution, MaskableDistribution):
    """The same for several choices."""

    _row_wise = True

    @property
    def distributions(self) -> list[Any]:
        """The distribution of each choice."""
        return self.distribution

    def proba_distribution(self, action_logits: Tensor) -> "MaskableMultiCategoricalDistribution":
        blocks = action_logits.reshape(-1, sum(self.action_dims)).split(self.action_dims, dim=1)
        self.distribution = [MaskableCategorical(logits=block) for block in blocks]
        return self


class MaskableBernoulliDistribution(MaskableMultiCategoricalDistribution):
    """Switches as choices between off and on, with a logit for each of the two."""

    _row_wise = True

    def __init__(self, action_dim: int) -> None:
        super().__init__([2] * action_dim)


def make_masked_proba_distribution(action_space: spaces.Space) -> Distribution:
    """The distribution that a maskable policy has for a space."""
    space, counts = action_space, option_counts(action_space)
    if not counts:
        raise NotImplementedError(f"Action masks are for Discrete, MultiDiscrete and MultiBinary actions, not {space}.")
    if isinstance(space, spaces.Discrete):
        return MaskableCategoricalDistribution(counts[0], start=int(space.start))
    if isinstance(space, spaces.MultiDiscrete):
        return MaskableMultiCategoricalDistribution(counts, start=space.start.ravel().tolist())
    if isinstance(space, spaces.MultiBinary):
        return MaskableBernoulliDistribution(len(counts))
    return make_proba_distribution(space)
