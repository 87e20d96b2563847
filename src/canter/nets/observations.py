"""Checking what a user hands to `predict`, and making a batch of it."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.batching import is_vectorized_observation
from canter.envs.spaces import maybe_transpose
from canter.envs.structure import describe, is_nested, leaf_at, leaves, nest


def refuse_reset_result(observation: Any, space: spaces.Space) -> None:
    """Raise ValueError for the `(observation, info)` of a Gymnasium `reset`, unless the space is like that."""
    if not (isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict)):
        return
    if not (isinstance(space, spaces.Tuple) and len(space) == 2 and isinstance(space[1], spaces.Dict)):
        raise ValueError(
            "predict() was given an (observation, info) pair. You are probably mixing Gym API and VecEnv API: "
            "write `obs, info = env.reset()` for a Gymnasium env, and `obs = env.reset()` for a VecEnv."
        )


def as_batch(observation: Any, space: spaces.Space) -> tuple[Any, int, bool]:
    """One observation or several as contiguous arrays with a leading axis, which may be views of the argument.

    :return: the batch, nested like the space; its number of rows; and whether it came with that axis.
    """
    if type(observation) is np.ndarray and observation.shape == space.shape and observation.dtype.kind != "O":
        return np.ascontiguousarray(observation[None]), 1, False
    if isinstance(observation, dict) and not isinstance(space, spaces.Dict):
        raise AssertionError(f"The observation provided is a dict but the obs space is {space}.")
    if not is_nested(space):
        batch, vectorized = _leaf_batch(observation, space)
        return batch, len(batch), vectorized
    if isinstance(space, spaces.Tuple) and isinstance(observation, tuple | list) and len(observation) != len(space):
        raise ValueError(f"The observation has {len(observation)} parts, and {space} has {len(space)}.")

    parts, vectorized = {}, False
    for path, leaf in leaves(space):
        try:
            value = leaf_at(observation, path)
        except (LookupError, TypeError):
            raise ValueError(f"The observation lacks {describe(path)}, which {space} has.") from None
        try:
            parts[path], has_axis = _leaf_batch(value, leaf)
        except ValueError as error:
            raise ValueError(f"In {describe(path)}: {error}") from None
        vectorized |= has_axis
    sizes = {len(part) for part in parts.values()}
    if len(sizes) > 1:
        found = ", ".join(f"{describe(path)} has {len(part)}" for path, part in parts.items())
        raise ValueError(f"The parts of the observation must have the same number of rows, but {found}.")
    return nest(space, list(parts.values())), sizes.pop(), vectorized


def _leaf_batch(value: Any, space: spaces.Space) -> tuple[np.ndarray, bool]:
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise TypeError(f"An observation of {space} must be numbers, not {value!r}.")
    if array.shape == space.shape:
        vectorized = False
    elif array.shape[1:] == space.shape and array.ndim:
        vectorized = True
    else:
        array = maybe_transpose(array, space)
        vectorized = is_vectorized_observation(array, space)
    return np.ascontiguousarray(array if vectorized else array[None]), vectorized
