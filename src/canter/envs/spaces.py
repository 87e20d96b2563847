"""Facts about spaces: which hold images, how large their values are, and whether two of them agree."""

import math
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.structure import children, describe, is_nested, leaves, map_space
from canter.legacy import guided

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
"""The leaves that a policy can read or produce."""


@guided
def is_image_space(
    observation_space: spaces.Space, check_channels: bool = False, normalized_image: bool = False
) -> bool:
    """Whether a space is a three-axis Box of uint8 pixels from 0 to 255.

    :param check_channels: also require 1, 3 or 4 channels (grey, RGB, RGB-D), which stacked frames need not have.
    :param normalized_image: the pixels are already scaled, so any dtype and bounds will do.
    """
    space = observation_space
    if not isinstance(space, spaces.Box) or len(space.shape) != 3:
        return False
    if not (normalized_image or (space.dtype == np.uint8 and not space.low.any() and (space.high == 255).all())):
        return False
    return not check_channels or space.shape[0 if is_image_space_channels_first(space) else -1] in (1, 3, 4)


def is_image_space_channels_first(observation_space: spaces.Box) -> bool:
    """Guess whether an image is [channel, height, width]: the shortest axis is taken for the channels."""
    shape = observation_space.shape
    shortest = shape.index(min(shape))
    if shortest == 1:
        warnings.warn(
            f"The shortest axis of the image shape {shape} is the middle one; treating it as channels-last.",
            stacklevel=2,
        )
    return shortest == 0


def channels_to_front(image: np.ndarray) -> np.ndarray:
    """A [..., channel, height, width] view of one [height, width, channel] image or a batch of them."""
    return image.transpose(2, 0, 1) if image.ndim == 3 else image.transpose(0, 3, 1, 2)


def maybe_transpose(observation: Any, observation_space: spaces.Space) -> Any:
    """Move the channels of each image to the front, where only that makes it fit its space."""
    if is_nested(observation_space):
        return map_space(lambda leaf, value: maybe_transpose(value, leaf), observation_space, observation)
    shape = observation_space.shape
    if shape is None or len(shape) != 3 or np.ndim(observation) not in (3, 4) or np.shape(observation)[-3:] == shape:
        return observation
    moved = channels_to_front(np.asarray(observation))
    return moved if moved.shape[-3:] == shape and is_image_space(observation_space) else observation


def _array_shape(space: spaces.Space, role: str) -> tuple[int, ...]:
    if not isinstance(space, ARRAY_SPACES):
        raise NotImplementedError(
            f"{space} {role} space is not supported. Use Box, Discrete, MultiDiscrete or MultiBinary, "
            "alone or inside Dict and Tuple."
        )
    return (1,) if isinstance(space, spaces.Discrete) else tuple(int(size) for size in space.shape)


def get_obs_shape(observation_space: spaces.Space) -> Any:
    """The shape in which one observation is stored: `(1,)` for Discrete, nested shapes for Dict and Tuple."""
    return map_space(lambda leaf: _array_shape(leaf, "observation"), observation_space)


def get_flattened_obs_dim(observation_space: spaces.Space) -> int:
    """The length of an observation once flattened, with its discrete parts one-hot."""
    return int(spaces.flatdim(observation_space))


def get_action_dim(action_space: spaces.Space) -> int:
    """How many numbers make up one action."""
    return sum(math.prod(_array_shape(leaf, "action")) for _, leaf in leaves(action_space))


def check_for_nested_spaces(obs_space: spaces.Space) -> None:
    """Raise NotImplementedError if a Dict or Tuple holds another. For code that needs this; canter does not."""
    for key, child in children(obs_space):
        if is_nested(child):
            raise NotImplementedError(f"Nested observation spaces are not supported here: {describe((key,))} nests.")


def check_for_correct_spaces(env: Any, observation_space: spaces.Space, action_space: spaces.Space) -> None:
    """Raise ValueError unless `env` has these spaces. A bound at the limit of its float type counts as infinite."""
    pairs = ("Observation", observation_space, env.observation_space), ("Action", action_space, env.action_space)
    for role, expected, found in pairs:
        if expected != found and not _differ_only_in_infinities(expected, found):
            raise ValueError(f"{role} spaces do not match: {expected} != {found} (expected, then the environment's)")


def _differ_only_in_infinities(one: spaces.Space, other: spaces.Space) -> bool:
    """CartPole's speeds were bounded by the largest float32 until Gymnasium 1.0, and saved models remember that."""
    if is_nested(one) and is_nested(other) and isinstance(one, spaces.Dict) == isinstance(other, spaces.Dict):
        ours, theirs = dict(children(one)), dict(children(other))
        return ours.keys() == theirs.keys() and all(_differ_only_in_infinities(ours[key], theirs[key]) for key in ours)
    return _opened(one) == _opened(other)


def _opened(space: spaces.Space) -> spaces.Space:
    if not (isinstance(space, spaces.Box) and space.low.dtype.kind == "f"):
        return space
    largest = np.finfo(space.low.dtype).max
    low, high = np.where(space.low == -largest, -np.inf, space.low), np.where(space.high == largest, np.inf, space.high)
    return spaces.Box(low, high, dtype=space.low.dtype.type)


def check_shape_equal(space1: spaces.Space, space2: spaces.Space) -> None:
    """Raise AssertionError unless two spaces are nested alike, with Boxes of the same shapes. Bounds may differ."""
    first, second = dict(leaves(space1)), dict(leaves(space2))
    if first.keys() != second.keys():
        raise AssertionError(f"spaces must have the same keys: {space1} != {space2}")
    for path, leaf in first.items():
        if isinstance(leaf, spaces.Box) and leaf.shape != second[path].shape:
            raise AssertionError(
                f"spaces must have the same shape: {leaf.shape} != {second[path].shape} for {describe(path)}"
            )
