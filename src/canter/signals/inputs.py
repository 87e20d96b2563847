"""Observations and actions of any space, as the signals' networks read them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.envs.spaces import get_action_dim
from canter.envs.structure import leaf_at, leaves
from canter.nets.actions import centre_and_radius
from canter.nets.mlagents.images import SMALLEST_SIDES
from canter.nets.preprocessing import encoding_of


def network_for(space: spaces.Space, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of an `Encoder`. Where the default convolutions do not fit a grid, it is read as a vector."""
    shapes = [leaf.shape for _, leaf in leaves(space) if isinstance(leaf, spaces.Box) and len(leaf.shape) == 3]
    is_small = any(min(shape[1:]) < SMALLEST_SIDES["simple"] for shape in shapes)
    return {"vis_encode_type": "fully_connected" if is_small else "simple", **settings}


def unit_actions(space: spaces.Space, actions: Any) -> np.ndarray:
    """A batch of actions as the environment takes them, in the form of `SignalBatch.actions`."""
    parts = []
    for path, leaf in leaves(space):
        part = np.asarray(leaf_at(actions, path)).reshape(-1, get_action_dim(leaf))
        if isinstance(leaf, spaces.Box):
            centre, radius = (each.ravel() for each in centre_and_radius(leaf))
            part = part.clip(leaf.low.ravel(), leaf.high.ravel())  # or GAIL would know an expert by its excess
            part = (part - centre) / np.where(radius > 0, radius, 1)
        parts.append(part.astype(np.float32))
    return np.concatenate(parts, 1)


class ActionCode:
    """A flat action's numbers, and then each of its choices one-hot. A switch is a choice of two.

    :ivar numbers: how many there are.
    :ivar branches: the options of each choice.
    """

    def __init__(self, space: spaces.Space) -> None:
        numbers, choices, branches, self.columns = [], [], [], 0
        for _, leaf in leaves(space):
            width = get_action_dim(leaf)
            if isinstance(leaf, spaces.Box):
                numbers.append((self.columns, width))
            else:
                kind: Any = spaces.MultiDiscrete([2] * width) if isinstance(leaf, spaces.MultiBinary) else leaf
                choices.append((self.columns, width, encoding_of(kind)))
                branches += np.ravel(kind.n if isinstance(kind, spaces.Discrete) else kind.nvec).tolist()
            self.columns += width
        self._numbers, self._choices, self.branches = tuple(numbers), tuple(choices), tuple(branches)
        self.numbers = sum(width for _, width in numbers)
        self.size = self.numbers + sum(branches)

    def __call__(self, actions: Tensor) -> Tensor:
        flat = actions.reshape(-1, self.columns).float()
        parts = [flat.narrow(1, first, width) for first, width in self._numbers]
        parts += [encoding.apply(flat.narrow(1, first, width), False) for first, width, encoding in self._choices]
        return torch.cat(parts, 1)
