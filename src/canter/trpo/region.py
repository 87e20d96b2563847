"""The trust region: its shape around the present policy, and the search for a step that stays inside it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal

from canter import replay
from canter.nets.distributions import Distribution
from canter.ops.natural_gradient import Product, gauss_newton, join, split_like


def _information(family: Any) -> list[tuple[Tensor, Tensor] | None]:
    """Each tensor that defines a distribution, with the Fisher information of its entries; None if that is unknown."""
    if isinstance(family, Distribution):
        return _information(family.distribution)
    if isinstance(family, list):
        return [pair for part in family for pair in _information(part)]
    if type(family) is Normal:
        precision = family.scale.detach().square().reciprocal()
        return [(family.loc, precision), (family.scale, 2 * precision)]
    if type(family) is Categorical:  # its logits are log-probabilities, so this is the information's definition
        return [(family.logits, family.probs.detach())]
    if type(family) is Bernoulli:
        return [(family.logits, (family.probs * (1 - family.probs)).detach())]
    return [None]


def fisher_product(distribution: Distribution, terms: int, parameters: Sequence[Tensor]) -> Product | None:
    """Multiplies by the Hessian of the mean of this many KL terms, or is None for an unknown kind of distribution.

    This is Schulman et al. 2015, appendix C.1, which skips the terms of a second derivative that add up to zero.
    """
    pairs = _information(distribution)
    if any(pair is None for pair in pairs):
        return None
    learned = [pair for pair in pairs if pair is not None and pair[0].requires_grad]
    return gauss_newton([output for output, _ in learned], [weight / terms for _, weight in learned], parameters)


def line_search(
    parameters: Sequence[Tensor],
    step: Tensor,
    judge: Callable[[], tuple[Tensor, Tensor]],
    objective: Tensor,
    limit: Tensor,
    shrink: Tensor,
    tries: int,
) -> Tensor:
    """Moves `parameters` by `step`, shrunk until the objective rises with a divergence below `limit`, or not at all.

    :param judge: gives the objective and the divergence for the parameters as they are.
    :return: the objective and the divergence where the search ended, and 1 if it moved.
    """
    origin, outcome = join(parameters), torch.stack([objective, *torch.zeros_like(objective).expand(2)])
    is_usable = step.isfinite().all()  # without damping there may be no curvature along the step

    def place(vector: Tensor) -> None:
        for parameter, values in zip(parameters, split_like(vector, parameters)):
            parameter.copy_(values)

    def attempt(share: Tensor, _: Tensor) -> tuple[Tensor, None]:
        replay.stop_if(~is_usable)
        place(origin + share * step)
        reached, divergence = judge()
        is_better = (reached > objective) & (divergence < limit)
        outcome.copy_(torch.where(is_better, torch.stack([reached, divergence, torch.ones_like(reached)]), outcome))
        replay.stop_if(is_better)
        return share * shrink, None

    replay.scan(attempt, torch.ones_like(shrink), torch.arange(tries, device=shrink.device))
    place(torch.where(outcome[2] > 0, join(parameters), origin))
    return outcome
