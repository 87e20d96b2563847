"""All that `predict` and the wrappers around it do, as one module of tensor operations."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from canter import replay
from canter.envs.masks import option_counts
from canter.envs.spaces import get_action_dim
from canter.envs.structure import leaf_at, leaves, nest
from canter.export.raw_space import moves_channels, statistics_of
from canter.nets.actions import centre_and_radius, stretch_of


class Agent(nn.Module):
    """From a batch of raw observations to the likeliest actions, as the environment takes them.

    :param raw_space: the space of those observations.
    :param normalization: a `VecNormalize` whose statistics to apply, or None.
    """

    policy: Any

    def __init__(self, policy: Any, raw_space: spaces.Space, normalization: Any) -> None:
        super().__init__()
        # Not a submodule, so that the file gets only the weights that acting reads, and no critic or target.
        vars(self)["policy"] = policy
        self._raw_space, self._normalization = raw_space, normalization
        self._statistics = statistics_of(normalization, policy.observation_space)

    def forward(
        self,
        obs: Any,
        action_masks: Tensor | None = None,
        state: tuple[Tensor, ...] = (),
        episode_start: Tensor | None = None,
    ) -> Any:
        """The actions or, for a recurrent policy, the actions and the next state."""
        seen = self.observe(obs)
        if action_masks is not None:
            for choice in action_masks.split(option_counts(self.policy.action_space), dim=1):
                replay.require(choice.any(dim=1), ValueError, "An action mask allows no action.")
        starts = None if episode_start is None else episode_start.float()
        chosen, state = self.policy.choose(seen, True, action_masks, state, starts)
        if getattr(self.policy, "action_limit", None) and not self.policy.squash_output and chosen.is_floating_point():
            offsets, factors = stretch_of(self.policy.action_space, self.policy.action_limit)
            chosen = _like(offsets, chosen) + _like(factors, chosen) * chosen.reshape(-1, len(factors))
        actions = _fit(chosen, self.policy.action_space, self.policy.squash_output)
        return (actions, tuple(state)) if state else actions

    def observe(self, obs: Any) -> Any:
        """Raw observations, as the policy takes them."""
        space = self.policy.observation_space
        return nest(space, [self._observe(leaf_at(obs, path), path, leaf) for path, leaf in leaves(space)])

    def _observe(self, values: Tensor, path: Any, seen: spaces.Space) -> Tensor:
        raw = leaf_at(self._raw_space, path)
        if moves_channels(raw, seen):
            values = values.permute(0, 3, 1, 2)
        if (statistics := self._statistics.get(path)) is None:
            return values
        # Many runtimes lack float64. Taking the mean off in two parts is as exact, where it dwarfs the deviation.
        floats, limit = np.promote_types(raw.dtype, np.float32), float(self._normalization.clip_obs)
        coarse = np.asarray(statistics.mean, floats)
        fine, deviation = statistics.mean - coarse, np.sqrt(statistics.var + self._normalization.epsilon)
        values = values.to(_torch_dtype(floats))
        centred = values - _like(coarse, values) - _like(fine, values)
        return (centred / _like(deviation, values)).clamp(-limit, limit).float()


def _fit(actions: Tensor, space: spaces.Space, squashed: bool) -> Any:
    """`BasePolicy.to_env_actions`, for tensors."""
    parts = [leaf for _, leaf in leaves(space)]
    widths = [get_action_dim(leaf) for leaf in parts]
    columns = actions.reshape(-1, sum(widths)).split(widths, dim=1) if len(parts) > 1 else [actions]
    return nest(space, [_fit_leaf(values, leaf, squashed and leaf is space) for values, leaf in zip(columns, parts)])


def _fit_leaf(actions: Tensor, space: Any, squashed: bool) -> Tensor:
    actions = actions.reshape(-1, *space.shape)
    if isinstance(space, spaces.Box):
        actions = actions.to(_torch_dtype(np.promote_types(space.dtype, np.float32)))
        if squashed:
            centre, radius = centre_and_radius(space)
            actions = _like(centre, actions) + _like(radius, actions) * actions
        if np.dtype(space.dtype).kind != "f":
            actions = actions.round()
        actions = actions.maximum(_like(space.low, actions)).minimum(_like(space.high, actions))
    return actions.to(_torch_dtype(space.dtype))


def _like(array: Any, tensor: Tensor) -> Tensor:
    return torch.tensor(array, dtype=tensor.dtype)


def _torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, np.dtype(dtype).name)
