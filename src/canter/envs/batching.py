"""Telling one observation from a batch of them by its shape."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.spaces import ARRAY_SPACES
from canter.envs.structure import Path, describe, leaf_at, leaves


def _has_env_axis(value: Any, space: spaces.Space, path: Path) -> bool:
    if not isinstance(space, ARRAY_SPACES):
        raise ValueError(f"Cannot tell whether {describe(path)} is a batch: {space} is not a supported space.")
    shape = np.shape(value)
    if shape == space.shape:
        return False
    if shape[1:] == space.shape:
        return True
    batched = "".join(f", {size}" for size in space.shape or ()) or ","
    raise ValueError(
        f"Unexpected observation shape {shape} for {describe(path)}, a {type(space).__name__}: "
        f"pass {space.shape} for one observation or (n_env{batched}) for a batch."
    )


def is_vectorized_observation(observation: Any, observation_space: spaces.Space) -> bool:
    """Whether an observation has a leading env axis. Raises ValueError if it fits the space neither way."""
    batched = {}
    for path, leaf in leaves(observation_space):
        try:
            value = leaf_at(observation, path)
        except (LookupError, TypeError):
            raise ValueError(f"The observation lacks {describe(path)}, which {observation_space} has.") from None
        batched[_has_env_axis(value, leaf, path)] = path
    if len(batched) == 2:
        raise ValueError(
            "There seems to be a mix of vectorized and non-vectorized observations: "
            f"{describe(batched[True])} has an env axis and {describe(batched[False])} has none."
        )
    return True in batched


# One rule serves every kind of space; these are Stable-Baselines3's names for its cases.
is_vectorized_box_observation = is_vectorized_observation
is_vectorized_discrete_observation = is_vectorized_observation
is_vectorized_multidiscrete_observation = is_vectorized_observation
is_vectorized_multibinary_observation = is_vectorized_observation
is_vectorized_dict_observation = is_vectorized_observation
