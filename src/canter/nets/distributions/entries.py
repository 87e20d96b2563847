"""A distribution entry by entry: each number, branch or switch of an action is one."""

from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from canter import replay
from canter.envs.spaces import get_action_dim
from canter.nets.distributions.composite import CompositeDistribution
from canter.nets.distributions.discrete import choice_log_prob
from canter.nets.distributions.gaussian import DiagGaussianDistribution, TanhBijector
from canter.nets.distributions.given import GivenDistribution


def entry_log_probs(family: Any, actions: Tensor, joint: Tensor | None = None) -> Tensor:
    """The terms, `[batch, entries]`, that add up to `joint`: what the policy made of `actions` when it filled `family`.

    A policy or a distribution of the user's may work out something else, and so the sum is checked.
    """
    terms = _terms(family, actions.reshape(len(actions), -1))
    if joint is None:
        return terms
    with torch.no_grad():
        gap = (terms.sum(1) - joint.flatten()).abs()
        problem = 'ratio="per_entry" needs a policy whose log-probability is the sum of its action_dist\'s entries.'
        replay.require(~(gap > 1e-3 * (1 + terms.abs().sum(1))), ValueError, problem)
    return terms


def _terms(family: Any, actions: Tensor) -> Tensor:
    inner = family.distribution
    if isinstance(family, CompositeDistribution):
        return torch.cat([_terms(*pair) for pair in zip(inner, actions.split(family.action_dims, dim=1))], 1)
    if isinstance(inner, list):
        starts = getattr(family, "start", (0,) * len(inner))
        return torch.stack([choice_log_prob(*each) for each in zip(inner, actions.unbind(1), starts)], 1)
    if isinstance(inner, torch.distributions.Categorical) and len(inner.batch_shape) == 1:
        return choice_log_prob(inner, actions[:, 0], getattr(family, "start", 0))[:, None]
    if isinstance(family, GivenDistribution) and family.start:
        actions = actions - family._offset(actions)
    while type(inner) is torch.distributions.Independent:
        inner = inner.base_dist
    if inner.event_shape:
        raise ValueError(f'ratio="per_entry" needs independent entries, which {type(inner).__name__} does not have.')
    if (bijector := getattr(family, "bijector", None)) is not None:
        unsquashed = TanhBijector.inverse(actions)
        return inner.log_prob(unsquashed) - bijector.log_prob_correction(unsquashed)
    return inner.log_prob(actions.float())


def averaged_entropy(family: Any, space: spaces.Space, entropy: Tensor) -> Tensor:
    """From the joint `entropy`, `[batch]`: the mean over continuous entries plus the sum over the others."""
    if isinstance(space, spaces.Box):
        return entropy / get_action_dim(space)
    if not (isinstance(family, CompositeDistribution) and family.continuous_dim > 1):
        return entropy
    parts = family.distribution
    terms = [
        part.entropy() / (family.continuous_dim if isinstance(part, DiagGaussianDistribution) else 1) for part in parts
    ]
    return sum(terms[1:], terms[0])
