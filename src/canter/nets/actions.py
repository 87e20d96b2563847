"""Fitting a policy's actions to their space. Bounds are read on every call, since a curriculum may change them."""

import functools
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.spaces import get_action_dim
from canter.envs.structure import leaves, nest

_LARGEST_INTEGER = {"u": np.nextafter(2.0**64, 0), "i": np.nextafter(2.0**63, 0), "b": 1.0}


def clip_to_box(actions: np.ndarray, space: spaces.Box) -> np.ndarray:
    """A batch of numbers as a new `[batch, *space.shape]` array of the nearest values that the Box contains."""
    low, high = space.low, space.high
    if actions.ndim != 2 or low.ndim != 1:
        actions = actions.reshape(len(actions), *low.shape)
    dtype = low.dtype
    if actions.dtype != dtype:
        actions = _cast(actions, dtype)
    # np.clip takes several times as long, and with one env the extra axis spares NumPy its broadcasting.
    return np.minimum(np.maximum(actions, low[None]), high[None])


def _cast(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """The nearest values that `dtype` has, where a plain cast would truncate, wrap around or overflow."""
    if dtype.kind == "f":
        if dtype.itemsize < values.itemsize:
            values = values.clip(np.finfo(dtype).min, np.finfo(dtype).max)
        return values.astype(dtype)
    lowest, highest = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    if values.dtype.kind in "iu" and np.can_cast(values.dtype, dtype):
        return values.astype(dtype)
    # The top of a 64-bit range is not a float, and rounds to one that is past it.
    highest_float = min(float(highest), _LARGEST_INTEGER[dtype.kind])
    return np.rint(values, dtype=np.float64).clip(lowest, highest_float).astype(dtype)


def fit_to_space(actions: np.ndarray, space: spaces.Space) -> Any:
    """A batch of a policy's actions in the shapes, dtypes and nesting of `space`, with Boxes clipped."""
    if isinstance(space, spaces.Box):
        return clip_to_box(actions, space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return actions.reshape(len(actions), *space.shape).astype(space.dtype, copy=False)  # type: ignore[misc]
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return actions
    parts, used = [], 0
    for _, leaf in leaves(space):
        width = get_action_dim(leaf)
        parts.append(fit_to_space(actions[:, used : used + width].copy(), leaf))
        used += width
    if used != actions.shape[1]:
        raise ValueError(f"An action of {space} has {used} entries, but the batch is {actions.shape}.")
    return nest(space, parts)


def stretch_of(space: spaces.Space, limit: float) -> tuple[np.ndarray, np.ndarray]:
    """Each entry's offset and factor, which map [-limit, limit] onto a flat action's Boxes and keep the rest."""
    offsets, factors = [], []
    for _, leaf in leaves(space):
        is_box, width = isinstance(leaf, spaces.Box), get_action_dim(leaf)
        centre, radius = centre_and_radius(leaf) if is_box else (np.zeros(width, np.float32), limit)  # type: ignore[arg-type]
        offsets.append(centre.ravel())
        factors.append(np.broadcast_to(radius / limit, centre.shape).astype(centre.dtype).ravel())
    return np.concatenate(offsets), np.concatenate(factors)


def centre_and_radius(space: spaces.Box) -> tuple[np.ndarray, np.ndarray]:
    """The middle of a Box and half its width, both finite. An entry that lacks a bound is given a width of 2."""
    return _centre_and_radius(space.low.tobytes(), space.high.tobytes(), space.low.dtype, space.shape)


@functools.lru_cache(maxsize=32)
def _centre_and_radius(
    low_bytes: bytes, high_bytes: bytes, dtype: np.dtype, shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    floats = np.promote_types(dtype, np.float32)
    low, high = (np.frombuffer(data, dtype).astype(floats) for data in (low_bytes, high_bytes))
    low = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high - 2, -1))
    high = np.where(np.isfinite(high), high, low + 2)
    # Halving comes first, because high - low overflows when the bounds are enormous.
    return (low / 2 + high / 2).reshape(shape), (high / 2 - low / 2).reshape(shape)
