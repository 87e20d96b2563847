"""How far a policy's actions are from demonstrated ones."""

from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces
from torch import Tensor
from torch.distributions import Categorical, Cauchy, Independent, Laplace, Normal, StudentT, TransformedDistribution

from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves
from canter.nets.actions import centre_and_radius
from canter.nets.distributions import CategoricalDistribution
from canter.nets.policies import BasePolicy, masking
from canter.ops.recurrence import State
from canter.training.cloning.examples import output_limit

LEAST_SPREAD = 0.05
"""The deviation that a perfect fit leaves, as a share of half the Box's width. `learn` needs some to explore with."""


class Part(NamedTuple):
    """One leaf of the action space."""

    entries: int
    least_spread: tuple[float, ...] | None
    """For each entry of a Box, in the policy's units."""


def parts_of(policy: Any) -> tuple[Part, ...]:
    def least_spread(leaf: spaces.Box) -> tuple[float, ...]:
        radii = centre_and_radius(leaf)[1].ravel()
        reach = np.full(len(radii), limit) if (limit := output_limit(policy)) else radii.clip(max=1)
        return tuple((LEAST_SPREAD * reach).tolist())

    found = [leaf for _, leaf in leaves(policy.action_space)]
    if not (_has_distribution(policy) or hasattr(policy, "scores") or isinstance(policy.action_space, spaces.Box)):
        raise TypeError(
            f"{type(policy).__name__} cannot be cloned: choices in {policy.action_space} have no gradient unless it "
            "defines `action_distribution`."
        )
    return tuple(
        Part(get_action_dim(leaf), least_spread(leaf) if isinstance(leaf, spaces.Box) else None) for leaf in found
    )


def _has_distribution(policy: Any) -> bool:
    if isinstance(policy, BasePolicy):
        return type(policy).action_distribution is not BasePolicy.action_distribution
    return hasattr(policy, "get_distribution")


def _distribution(policy: Any, obs: Any, masks: Tensor | None, memory: tuple[Tensor, ...]) -> Any:
    """What `predict` draws from. None if it only has an action."""
    if not _has_distribution(policy):
        space = policy.action_space
        if isinstance(space, spaces.Box):
            return None
        family = CategoricalDistribution(int(space.n), start=int(space.start)).proba_distribution(policy.scores(obs))
        family.apply_masking(masks)
        return family
    if isinstance(policy, BasePolicy):
        return policy.action_distribution(obs, masks, *memory)
    if memory:  # here and below, one that is built on Stable-Baselines3's classes
        return policy.get_distribution(obs, memory[1:], memory[0], **masking(masks))[0]
    return policy.get_distribution(obs, **masking(masks))


def _spread(family: Any) -> Tensor | None:
    """The standard deviation before any squashing, or whatever scale takes its place."""
    inner = family.distribution
    while isinstance(inner, Independent | TransformedDistribution):
        inner = inner.base_dist
    return inner.scale if isinstance(inner, Normal | Laplace | Cauchy | StudentT) else None


def continuous_loss(likeliest: Tensor, spread: Tensor | None, target: Tensor, least_spread: Tensor) -> Tensor:
    """The squared error of each entry, and a term that fits the spread to the size of that error. `[batch, entry]`.

    A likelihood would do both, but it is infinite for an action at the bound of a squashed policy, and it has no lower
    limit for an expert who never varies.
    """
    error = likeliest - target
    if spread is None:
        return error.square()
    return error.square() + (spread - error.detach().abs().maximum(least_spread)).square()


def cloning_loss(
    policy: Any, parts: tuple[Part, ...], obs: Any, targets: tuple[Tensor, ...], masks: Tensor | None, state: State
) -> Tensor:
    """`continuous_loss` averaged over the Box entries, plus cross-entropy averaged over the choices. `[batch]`.

    :param state: what each window starts from, for a policy with memory. The batch is then `[window * time]`.
    """
    memory = (state[0].new_zeros(len(targets[0])), *state) if state else ()
    family = _distribution(policy, obs, masks, memory)
    if family is None:
        return (policy._predict(obs, deterministic=True).reshape(targets[0].shape) - targets[0]).square().mean(1)
    continuous, discrete = [], []
    for part, own, target in zip(parts, family.distribution if is_nested(policy.action_space) else [family], targets):
        if part.least_spread is None:
            is_one_choice = isinstance(own.distribution, Categorical) and part.entries == 1
            discrete.append(-own.log_prob(target[:, 0] if is_one_choice else target))
        else:
            least = target.new_tensor(part.least_spread)
            continuous.append(continuous_loss(own.mode(), _spread(own), target, least).sum(1))
    entries = sum(part.entries for part in parts if part.least_spread is not None)
    choices = sum(part.entries for part in parts) - entries
    means = [sum(terms[1:], terms[0]) / count for terms, count in ((continuous, entries), (discrete, choices)) if terms]
    return sum(means[1:], means[0])
