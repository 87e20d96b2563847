"""Stepping one environment of a VecEnv and taking copies of what it returns, in this process or in a worker."""

import math
from copy import deepcopy
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.envs.contract import bad_step, checked_reset, env_name
from canter.envs.faults import BadStepError, as_reward, check_cast, same_shape
from canter.envs.masks import FINAL_MASK, KEEPS_FINAL_MASK
from canter.envs.structure import Path, describe, is_nested, leaf_at, leaves, nest

_IMMUTABLE = frozenset({bool, int, float, str, bytes, type(None), *np.sctypeDict.values()} - {np.void, np.object_})
_ALIGNMENT = 64


def snapshot(value: Any) -> Any:
    """A copy that later changes to `value` cannot reach. Several times quicker than `deepcopy` on ordinary infos."""
    kind = type(value)
    if kind is dict:
        return {key: part if type(part) in _IMMUTABLE else snapshot(part) for key, part in value.items()}
    if kind is np.ndarray and not value.dtype.hasobject:
        return value.copy()
    if kind is list or kind is tuple:
        return kind([part if type(part) in _IMMUTABLE else snapshot(part) for part in value])
    return value if kind in _IMMUTABLE else deepcopy(value)


class ObservationBuffer:
    """The latest observation of each environment: an array [env, ...] for each leaf of the space.

    Leaves with no fixed shape (Text, Graph, Sequence) are arrays of objects, and never lie in `memory`.

    :param memory: a block of `ObservationBuffer.size(space, num_envs)` bytes to lay the arrays out in.
    """

    def __init__(self, space: spaces.Space, num_envs: int, memory: memoryview | None = None) -> None:
        self.space = space
        self.arrays: dict[Path, np.ndarray] = {}
        offset = 0
        for path, leaf in leaves(space):
            if leaf.shape is None:
                self.arrays[path] = np.empty(num_envs, object)
            elif memory is None:
                self.arrays[path] = np.zeros((num_envs, *leaf.shape), leaf.dtype)
            else:
                self.arrays[path] = np.ndarray((num_envs, *leaf.shape), leaf.dtype, memory, offset)
                offset += self.size(leaf, num_envs)
        self.shapeless = [path for path, leaf in leaves(space) if leaf.shape is None]
        self.plain = None if is_nested(space) or self.shapeless else self.arrays[()]
        self.plain_shape = space.shape
        self.plain_floats = self.plain if self.plain is not None and self.plain.dtype.kind == "f" else None
        """`plain`, if a NaN that is assigned to it stays one."""

    @staticmethod
    def size(space: spaces.Space, num_envs: int) -> int:
        """The bytes that the arrays take."""
        sizes = [
            num_envs * math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize
            for _, leaf in leaves(space)
            if leaf.shape is not None
        ]
        return sum(math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes)

    def write(self, index: int, observation: Any, env: gym.Env) -> None:
        """Store the observation of environment `index`. Raises `BadStepError` if it does not fit the space."""
        if self.plain is not None and getattr(observation, "shape", None) == self.plain_shape:
            check_cast(observation, self.plain.dtype, (), index)
            self.plain[index] = observation
            return
        for path, array in self.arrays.items():
            try:
                value = leaf_at(observation, path)
            except (LookupError, TypeError):
                problem = f"an observation without {describe(path)}, which its space has"
                raise BadStepError(problem, index, path, who=env_name(env, index)) from None
            try:
                value = snapshot(value) if path in self.shapeless else _fitted(value, array.shape[1:])
                check_cast(value, array.dtype, path, index)
                array[index] = value
            except BadStepError:
                raise
            except (ValueError, TypeError, OverflowError) as error:
                problem = f"an unusable {describe(path, 'observation')}"
                raise BadStepError(problem, index, path, str(error), env_name(env, index)) from None

    def row(self, index: int) -> Any:
        """A copy of one environment's observation."""
        return nest(self.space, [snapshot(array[index]) for array in self.arrays.values()])

    def batch(self) -> Any:
        """A copy of all the observations."""
        if self.plain is not None:
            return self.plain.copy()
        return nest(self.space, [array.copy() for array in self.arrays.values()])


def _fitted(value: Any, shape: tuple[int, ...]) -> Any:
    """`value` in the given shape. Leading axes of length one may come or go, but nothing is broadcast."""
    if value is None:  # which NumPy would store as NaN
        raise ValueError("it is None")
    found = () if type(value) is int else np.shape(value)
    if found == shape:
        return value
    if not same_shape(found, shape):
        raise ValueError(f"its shape is {found}, but the observation space has shape {shape}")
    return np.reshape(value, shape)


def reset_env(env: gym.Env, index: int, seed: int | None, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Reset an environment on the user's request: (observation, a copy of its info)."""
    observation, info = checked_reset(env, {"seed": seed, "options": options} if options else {"seed": seed}, index)
    return observation, snapshot(info)


def step_env(
    env: gym.Env, index: int, action: Any, buffer: ObservationBuffer, options: dict[str, Any] | None = None
) -> tuple[Any, Any, dict[str, Any], dict[str, Any] | None]:
    """Step an environment, and reset it, with any `options`, if that ends its episode.

    Returns (observation, reward, info, reset info); the last is None while the episode goes on.
    """
    try:
        result = env.step(action)
    except BadStepError as error:  # a Monitor does not know its index
        error.env = index
        raise
    try:
        observation, reward, terminated, truncated, info = result
        entries = info.items()
    except (ValueError, TypeError, AttributeError):
        raise bad_step(env, result, index) from None
    try:
        reward = float(reward)
    except (TypeError, ValueError, OverflowError):
        reward = as_reward(reward, index)
    info = snapshot(dict(entries)) if info else {}
    if not (terminated or truncated):
        info["TimeLimit.truncated"] = False
        return observation, reward, info, None
    info["TimeLimit.truncated"] = not terminated
    if not terminated and vars(env).get(KEEPS_FINAL_MASK):
        info[FINAL_MASK] = np.array(env.get_wrapper_attr("action_masks")())
    buffer.write(index, observation, env)
    info["terminal_observation"] = buffer.row(index)
    observation, reset_info = checked_reset(env, {"options": snapshot(options)} if options else {}, index)
    return observation, reward, info, snapshot(reset_info)
