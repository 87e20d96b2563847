"""The buffer of on-policy algorithms: one rollout, its advantages, and minibatches of it."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.data.buffers import BaseBuffer, built_in
from canter.data.buffers import overridden as overridden
from canter.data.memory import allocating_rollout
from canter.data.samples import MaskableRolloutBufferSamples, RolloutBufferSamples
from canter.envs.masks import mask_size
from canter.envs.structure import is_nested, map_space
from canter.ops.returns import generalized_advantage
from canter.replay.tree import map_leaves

_SAMPLED = ("observations", "actions", "values", "log_probs", "advantages", "returns")
_read_sampled = operator.attrgetter(*_SAMPLED)
_EXACT_IN_FLOAT32 = 1 << 24


def as_array(values: Any) -> np.ndarray:
    return values.numpy(force=True) if isinstance(values, Tensor) else np.asarray(values)


def _advantages_and_returns(
    rewards: Tensor, values: Tensor, starts: Tensor, last_values: Tensor, dones: Tensor, factors: Tensor
) -> tuple[Tensor, Tensor]:
    ends = torch.cat([starts[1:].float(), dones.float().reshape(1, -1)])
    values = values.float()
    advantages = generalized_advantage(rewards.float(), values, last_values.float().flatten(), ends, *factors.unbind())
    return advantages, advantages + values


def _action_dtype(space: spaces.Space) -> Any:
    """The space's own, unless that would round what the policy chose, and so change its probability."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        size = space.n if isinstance(space, spaces.Discrete) else space.nvec
        if np.max(np.abs(space.start.astype(np.float64)) + size) > _EXACT_IN_FLOAT32:
            raise ValueError(f"{space} has actions beyond 2**24, which minibatches, being float32, cannot tell apart.")
    elif is_nested(space) or (isinstance(space, spaces.Box) and space.dtype != np.float64):
        return np.float32
    return space.dtype


@built_in
class RolloutBuffer(BaseBuffer):
    """Its arrays are [time, env, ...] while it fills. The first `get` makes those that it samples [env * time, ...].

    Dict and Tuple observations are the same nesting of arrays. `reset` makes new arrays, so any that you keep are
    yours. `episode_starts` marks the first step of each episode.

    :param gae_lambda: from 0, where an advantage is one step's error, to 1, where it is the whole return's.
    """

    observations: Any
    action_masks: Any = None
    """What was allowed at each step, if `add` has been told."""
    size_varies = False
    """Whether each rollout has another number of rows, on which no program may then depend."""

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        super().__init__(buffer_size, observation_space, action_space, device, n_envs=n_envs)
        self.gae_lambda = gae_lambda
        self.gamma = gamma
        self._action_dtype = _action_dtype(action_space)
        with allocating_rollout(self):
            self.reset()

    def reset(self) -> None:
        steps = (self.buffer_size, self.n_envs)
        self.observations = None  # so that two rollouts of images are never held at once
        space = self.observation_space
        self.observations = (
            _rows(steps, space) if type(space) is spaces.Box else map_space(lambda leaf: _rows(steps, leaf), space)
        )
        self.actions = np.zeros((*steps, self.action_dim), self._action_dtype)
        columns = np.zeros((6, *steps), np.float32)
        self.rewards, self.episode_starts, self.values, self.log_probs, self.advantages, self.returns = columns
        self.action_masks, self.generator_ready = None, False
        super().reset()

    def add(
        self,
        obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        episode_start: np.ndarray,
        value: Tensor | np.ndarray,
        log_prob: Tensor | np.ndarray,
        *,
        action_masks: np.ndarray | None = None,
    ) -> None:
        """Stores one step of every environment. `value` and `log_prob` are the policy's, for `obs` and `action`."""
        row = self.pos
        if not type(value) is type(log_prob) is np.ndarray:
            value, log_prob = as_array(value), as_array(log_prob)
        if type(obs) is np.ndarray and obs.ndim + 1 == self.observations.ndim:
            self.observations[row] = obs
        else:
            map_space(lambda _, rows, leaf: _put(rows, row, leaf), self.observation_space, self.observations, obs)
        self.actions[row] = action.reshape(self.n_envs, -1)
        self.rewards[row] = reward
        self.episode_starts[row] = episode_start
        self.values[row] = value.ravel()
        self.log_probs[row] = log_prob if log_prob.ndim == 1 else log_prob.reshape(self.log_probs.shape[1:])
        if action_masks is not None:
            if self.action_masks is None:
                self._allow_everything()
            self.action_masks[row] = np.asarray(action_masks).reshape(self.n_envs, -1)
        self.pos = row + 1
        self.full = self.pos == self.buffer_size

    def _allow_everything(self) -> None:
        self.mask_dims = mask_size(self.action_space)
        self.action_masks = np.ones((self.buffer_size, self.n_envs, self.mask_dims), bool)

    def compute_returns_and_advantage(self, last_values: Tensor | np.ndarray, dones: np.ndarray) -> None:
        """Fills `advantages` by GAE, and `returns` with the value targets: advantages plus values.

        :param last_values: the value of each environment's observation after the last step.
        :param dones: whether each environment's episode ended on the last step.
        """
        factors = np.array([self.gamma, self.gae_lambda], np.float32)
        arrays = self.rewards, self.values, self.episode_starts, as_array(last_values), np.asarray(dones), factors
        self.advantages[...], self.returns = self._runtime.step("advantages", _advantages_and_returns)(*arrays)

    def flattened(self) -> Any:
        """The whole rollout as one batch of arrays, [env * time, ...]."""
        if not self.full:
            raise AssertionError(f"The rollout is not whole: it has {self.pos} of {self.buffer_size} steps.")
        if not self.generator_ready:
            attributes, flatten = vars(self), self.swap_and_flatten
            for name in _SAMPLED if self.action_masks is None else (*_SAMPLED, "action_masks"):
                array = attributes[name]
                attributes[name] = flatten(array) if type(array) is np.ndarray else map_leaves(flatten, array)
            self.generator_ready = True
        return self._columns()

    def _columns(self) -> Any:
        columns = _read_sampled(self)
        if self.action_masks is None:
            return RolloutBufferSamples._make(columns)
        return MaskableRolloutBufferSamples._make((*columns, self.action_masks))

    def in_units(self, batch_size: int | None) -> tuple[Any, int]:
        """The rollout with what an epoch shuffles along its first axis, and how many of those make a minibatch."""
        rollout = self.flattened()
        return rollout, min(batch_size or len(rollout.returns), len(rollout.returns))

    def shuffled_rows(self, epochs: int, rows: int | None = None) -> np.ndarray:
        """A new order for each epoch, [epochs, rows]: by default, of the flattened rollout's rows."""
        return np.array([self._generator.permutation(rows or self.buffer_size * self.n_envs) for _ in range(epochs)])

    def get(self, batch_size: int | None = None) -> Iterator[Any]:
        """One epoch: every step once, shuffled, in minibatches of which the last may be short. None is one batch."""
        rollout, size = self.in_units(batch_size)
        (order,) = self.shuffled_rows(1, len(rollout.returns))
        for start in range(0, len(order), size):
            yield self._get_samples(order[start : start + size])

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        return as_minibatch(map_leaves(lambda array: self.to_torch(array[batch_inds]), self._columns()))


def as_minibatch(units: Any) -> Any:
    """Some of what `in_units` gives, in the shapes and dtypes that a loss takes."""
    rows, more = units, []
    if hasattr(units, "lstm_states"):
        rows = map_leaves(lambda column: column.flatten(0, 1), units._replace(lstm_states=()))
        more = [map_leaves(lambda part: part.transpose(0, 1).contiguous(), units.lstm_states)]
    more += [column.float() for column in rows[6 + len(more) :]]
    return type(units)(rows[0], rows[1].float(), *[column.flatten() for column in rows[2:6]], *more)


def _rows(steps: tuple[int, int], leaf: spaces.Space) -> np.ndarray:
    return np.zeros(steps + (leaf.shape or (1,)), leaf.dtype)


def _put(rows: np.ndarray, row: int, value: Any) -> None:
    rows[row] = np.reshape(value, rows.shape[1:])


class DictRolloutBuffer(RolloutBuffer):
    """`RolloutBuffer` for Dict observations alone."""

    def reset(self) -> None:
        if not isinstance(self.observation_space, spaces.Dict):
            raise AssertionError("DictRolloutBuffer must be used with Dict obs space only")
        super().reset()


class MaskableRolloutBuffer(RolloutBuffer):
    """`RolloutBuffer` that always has `action_masks`. A step that is added without one allows everything."""

    def reset(self) -> None:
        super().reset()
        self._allow_everything()


class MaskableDictRolloutBuffer(MaskableRolloutBuffer, DictRolloutBuffer):
    """`MaskableRolloutBuffer` for Dict observations alone."""
