"""The probabilities of actions, in the terms of the environment's action space."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.envs.spaces import get_action_dim
from canter.envs.structure import is_nested, leaves, map_space, nest
from canter.nets.actions import centre_and_radius, stretch_of
from canter.replay.tree import leaves_of


def describe(family: Any, space: spaces.Space, logp: bool) -> Any:
    """The probability of each option or, for a Box, the mean and standard deviation. All are `[batch, ...]`."""
    inner = family.distribution
    if is_nested(space):
        return nest(space, [describe(part, leaf, logp) for part, (_, leaf) in zip(inner, leaves(space))])
    if isinstance(space, spaces.Box):
        return [values.reshape(-1, *space.shape) for values in (inner.mean, inner.stddev)]
    if isinstance(space, spaces.MultiBinary):
        logits = torch.stack([c.logits.diff()[:, 0] for c in inner], 1) if isinstance(inner, list) else inner.logits
        return (torch.nn.functional.logsigmoid if logp else torch.sigmoid)(logits).reshape(-1, *space.shape)
    if isinstance(inner, list):
        return [choice.logits if logp else choice.probs for choice in inner]
    return inner.logits if logp else inner.probs


def log_likelihood(
    family: Any,
    space: spaces.Space,
    actions: Any,
    rows: int,
    squashed: bool,
    device: torch.device,
    limit: float | None = None,
) -> Tensor:
    """Of one action for each row, `[rows, 1]`. A `squashed` Box's distribution is over [-1, 1], and is stretched.

    :param limit: the policy's `action_limit`.
    """

    def as_columns(leaf: spaces.Space, values: Any) -> np.ndarray:
        columns, width = np.asarray(values, np.float32), get_action_dim(leaf)
        if columns.size != rows * width:
            raise ValueError(
                f"Expected an action of {leaf} for each of {rows} observations, not shape {columns.shape}."
            )
        return columns.reshape(rows, width)

    flat, stretch = np.concatenate(leaves_of(map_space(as_columns, space, actions)), axis=1), 0.0
    if squashed := squashed and isinstance(space, spaces.Box):
        centre, radius = (values.ravel() for values in centre_and_radius(space))  # type: ignore[arg-type]
        flat, stretch = (flat - centre) / radius, float(np.log(radius).sum())
    elif limit:
        offsets, factors = stretch_of(space, limit)
        flat, stretch = (flat - offsets) / factors, float(np.log(factors).sum())
    tensor = torch.as_tensor(flat[:, 0] if isinstance(space, spaces.Discrete) else flat, device=device).float()
    log_prob = family.log_prob(tensor).reshape(rows, 1) - stretch
    return log_prob.masked_fill((tensor.abs() > 1).any(dim=1, keepdim=True), -torch.inf) if squashed else log_prob
