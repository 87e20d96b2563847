"""The distribution for each action space, and the product of several for Dict and Tuple spaces."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.envs.masks import mask_size
from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves
from canter.nets.distributions.base import Distribution
from canter.nets.distributions.discrete import (
    BernoulliDistribution,
    CategoricalDistribution,
    MultiCategoricalDistribution,
    split_masks,
)
from canter.nets.distributions.gaussian import DiagGaussianDistribution
from canter.nets.distributions.state_dependent import StateDependentNoiseDistribution


def make_proba_distribution(
    action_space: spaces.Space, use_sde: bool = False, dist_kwargs: dict[str, Any] | None = None
) -> Distribution:
    """The distribution that suits a space.

    :param use_sde: for a Box, explore with gSDE and not with independent Gaussians.
    :param dist_kwargs: more arguments for the distribution's constructor.
    """
    space, options = action_space, dist_kwargs or {}
    if isinstance(space, spaces.Box):
        family = StateDependentNoiseDistribution if use_sde else DiagGaussianDistribution
        return family(get_action_dim(space), **options)
    if isinstance(space, spaces.Discrete):
        return CategoricalDistribution(int(space.n), start=int(space.start), **options)
    if isinstance(space, spaces.MultiDiscrete):
        return MultiCategoricalDistribution(space.nvec.ravel().tolist(), start=space.start.ravel().tolist(), **options)
    if isinstance(space, spaces.MultiBinary):
        return BernoulliDistribution(get_action_dim(space), **options)
    if is_nested(space):
        return CompositeDistribution(space, **options)
    raise NotImplementedError(
        f"A probability distribution is not implemented for the action space {space}. "
        "Use Box, Discrete, MultiDiscrete or MultiBinary, alone or inside Dict and Tuple."
    )


def _fits_float32(leaf: spaces.Space) -> bool:
    if not isinstance(leaf, spaces.Discrete | spaces.MultiDiscrete):
        return True
    first = np.asarray(leaf.start, np.float64)
    last = first + (leaf.n if isinstance(leaf, spaces.Discrete) else leaf.nvec) - 1
    return bool(first.min() >= -(2**24) and last.max() <= 2**24)


class CompositeDistribution(Distribution):
    """Independent distributions for the leaves of a Dict or Tuple space.

    Actions are floats, `[batch, action_dim]`: each leaf flattened, side by side in the space's order.

    :ivar parts: the family of each leaf.
    :ivar distribution: a copy of each part that holds the present batch.
    """

    _row_wise = True
    _outputs: Any = replay.Scratch()

    def __init__(self, action_space: spaces.Space) -> None:
        super().__init__()
        leaf_spaces = [leaf for _, leaf in leaves(action_space)]
        if not leaf_spaces:
            raise ValueError(f"The action space {action_space} is empty.")
        if not all(_fits_float32(leaf) for leaf in leaf_spaces):
            raise ValueError(
                f"The actions of {action_space} are held as float32, whose whole numbers end at 2**24. "
                "Number the choices from nearer to zero."
            )
        self.parts = [make_proba_distribution(leaf) for leaf in leaf_spaces]
        self.action_dims = [get_action_dim(leaf) for leaf in leaf_spaces]
        self.action_dim = sum(self.action_dims)
        # A mean for each number, or a logit for each option or switch.
        self._parameter_counts = [int(spaces.flatdim(leaf)) for leaf in leaf_spaces]
        self._mask_sizes = [mask_size(leaf) for leaf in leaf_spaces]
        self.continuous_dim = sum(get_action_dim(leaf) for leaf in leaf_spaces if isinstance(leaf, spaces.Box))

    def proba_distribution_net(
        self, latent_dim: int, log_std_init: float = 0.0
    ) -> tuple[nn.Module, nn.Parameter | None]:
        """One layer for every part's means or logits, and a log standard deviation for the Box entries, if any."""
        log_std = nn.Parameter(torch.ones(self.continuous_dim) * log_std_init) if self.continuous_dim else None
        return nn.Linear(latent_dim, sum(self._parameter_counts)), log_std

    def proba_distribution(self, parameters: Tensor, log_std: Tensor | None = None) -> "CompositeDistribution":
        filled: list[Distribution] = []
        used = 0
        for part, block in zip(self.parts, parameters.split(self._parameter_counts, dim=1)):
            if not isinstance(part, DiagGaussianDistribution):
                filled.append(part.proba_distribution(block).snapshot())
            elif log_std is None:
                raise ValueError("An action space with a Box in it needs a log_std.")
            else:
                filled.append(part.proba_distribution(block, log_std.narrow(-1, used, part.action_dim)).snapshot())
                used += part.action_dim
        self.distribution, self._outputs = filled, parameters
        return self

    def apply_masking(self, masks: Any) -> None:
        self.distribution = [part.snapshot() for part in self.distribution]
        blocks = split_masks(masks, self._outputs, self._mask_sizes)
        for part, block, size in zip(self.distribution, blocks, self._mask_sizes):
            if size:
                part.apply_masking(block)

    def log_prob(self, actions: Tensor) -> Tensor:
        terms = [
            part.log_prob(block.squeeze(1) if isinstance(part, CategoricalDistribution) else block)
            for part, block in zip(self.distribution, actions.split(self.action_dims, dim=1))
        ]
        return sum(terms[1:], terms[0])

    def entropy(self) -> Tensor | None:
        terms = [part.entropy() for part in self.distribution]
        return None if any(term is None for term in terms) else sum(terms[1:], terms[0])

    def sample(self) -> Tensor:
        return self._join([part.sample() for part in self.distribution])

    def mode(self) -> Tensor:
        return self._join([part.mode() for part in self.distribution])

    def _join(self, blocks: list[Tensor]) -> Tensor:
        return torch.cat([(block.unsqueeze(1) if block.dim() == 1 else block).to(self._outputs) for block in blocks], 1)
