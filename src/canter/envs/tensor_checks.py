"""What a tensor environment's methods must return, and the errors for those that stray from it."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.envs.structure import Path, describe, leaf_at, leaves, map_space

DTYPES = {
    np.dtype(name): getattr(torch, name)
    for name in ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
}
_MOST_LISTED = 64
"""Up to about here, Python finds the range of some numbers sooner than NumPy."""
_LEAVES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


def check_space(space: Any, name: str) -> None:
    for _, leaf in leaves(space):
        if not isinstance(leaf, _LEAVES) or leaf.dtype not in DTYPES:
            raise TypeError(
                f"The {name} of a TensorEnv must be made of Box, Discrete, MultiDiscrete and MultiBinary spaces "
                f"with dtypes that PyTorch computes in, unlike {leaf!r}."
            )


def _tensor(value: Any, shape: tuple[int, ...], who: str, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{who} returned a {type(value).__name__} as {what}, which must be a tensor of shape {shape}.")
    if value.shape != shape:
        raise ValueError(f"{who} returned {what} with shape {tuple(value.shape)}, and it should be {shape}.")
    return value


def check_first_state(state: Any, rows: int, device: torch.device, who: str, path: Path = ()) -> None:
    what = describe(path, "state")
    if isinstance(state, (dict, tuple, list)) and state:
        for key, part in state.items() if isinstance(state, dict) else enumerate(state):
            check_first_state(part, rows, device, who, (*path, key))
    elif not isinstance(state, Tensor):
        raise TypeError(
            f"{who} returned a {type(state).__name__} as {what}. Use tensors, alone or in tuples and dicts."
        )
    elif state.shape[:1] != (rows,):
        raise ValueError(
            f"{who} returned {what} with shape {tuple(state.shape)}. It needs a row for each of {rows} envs."
        )
    elif state.device != device:
        raise ValueError(f"{who} returned {what} on {state.device}. Make tensors with device=self.device, {device}.")


def like_state(state: Any, model: Any, who: str, path: Path = ()) -> Any:
    """`state`, which must have the form of `model`. Its dicts come back in the order of that one's."""
    what = describe(path, "state")
    if isinstance(model, Tensor):
        if _tensor(state, tuple(model.shape), who, what).dtype != model.dtype:
            raise TypeError(f"{who} returned {what} as {state.dtype}, and it was {model.dtype} at the last reset.")
        return state
    if isinstance(model, dict):
        if not isinstance(state, dict) or set(state) != set(model):
            raise ValueError(f"{who} must return {what} as a dict with the keys {list(model)}, as at the last reset.")
        return {key: like_state(state[key], part, who, (*path, key)) for key, part in model.items()}
    if not isinstance(state, (tuple, list)) or len(state) != len(model):
        raise ValueError(f"{who} must return {what} as a tuple of {len(model)}, as at the last reset.")
    parts = [like_state(state[index], part, who, (*path, index)) for index, part in enumerate(model)]
    return type(model)(parts) if type(model) in (tuple, list) else type(model)(*parts)


def checked_observation(obs: Any, space: spaces.Space, rows: int, who: str) -> Any:
    """`obs` in the dtypes of its space."""
    for path, leaf in leaves(space):
        try:
            value = None if path and isinstance(obs, Tensor) else leaf_at(obs, path)
        except (LookupError, TypeError):
            value = None
        if value is None and path:
            raise ValueError(f"{who} returned an observation without {describe(path)}, which its space has.")
        value = _tensor(value, (rows, *(leaf.shape or ())), who, describe(path))
        if value.dtype.is_complex or (value.dtype.is_floating_point and not DTYPES[leaf.dtype].is_floating_point):  # type: ignore[index]
            raise TypeError(f"{who} returned {describe(path)} as {value.dtype}, and its space holds {leaf.dtype}.")
    return map_space(lambda leaf, value: value.to(DTYPES[leaf.dtype]), space, obs)


def checked_outcome(result: Any, before: Any, rows: int, who: str) -> tuple[Any, Tensor, Tensor, Tensor]:
    """The state, rewards, terminated and truncated in what `step_state` has returned."""
    if not isinstance(result, tuple) or len(result) not in (3, 4):
        found = f"{len(result)} values" if isinstance(result, tuple) else f"a {type(result).__name__}"
        raise ValueError(f"{who} returned {found}, and not (state, reward, terminated) or those and truncated.")
    flags = []
    for what, value in zip(("terminated", "truncated"), result[2:]):
        if _tensor(value, (rows,), who, what).dtype != torch.bool:
            raise TypeError(f"{who} returned {what} as {value.dtype}, and it should be torch.bool.")
        flags.append(value)
    rewards = _tensor(result[1], (rows,), who, "the reward").float()
    truncated = flags[1] if len(flags) > 1 else torch.zeros_like(flags[0])
    return like_state(result[0], before, who), rewards, flags[0], truncated


def checked_actions(space: spaces.Space, actions: Any, rows: int) -> np.ndarray:
    """A batch for a space that is not nested, in its shape and dtype."""
    shape = (rows, *(space.shape or ()))
    if type(actions) is np.ndarray and actions.shape == shape and actions.dtype == space.dtype:
        return _check_choices(space, actions)
    array = actions.numpy(force=True) if isinstance(actions, Tensor) else np.asarray(actions)
    if array.shape[:1] != (rows,) or array.size != np.prod(shape):
        raise ValueError(f"The actions have shape {array.shape}, and {rows} envs of {space} need {shape}.")
    with np.errstate(invalid="ignore"):
        cast = array.astype(space.dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise ValueError(f"The actions of {space} are whole numbers of its dtype, unlike {array[cast != array][0]}.")
    return _check_choices(space, cast.reshape(shape))


def bounds_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest values in a space that is not nested."""
    if isinstance(space, spaces.Box):
        return space.low, space.high
    start = getattr(space, "start", 0)
    count = space.n if isinstance(space, spaces.Discrete) else getattr(space, "nvec", 2)
    return np.asarray(start), np.asarray(start + (count - 1))


def _check_choices(space: Any, actions: np.ndarray) -> np.ndarray:
    if type(space) is spaces.Discrete and len(actions) <= _MOST_LISTED:
        listed, start = actions.tolist(), int(space.start)
        if start <= min(listed) and max(listed) < start + int(space.n):
            return actions
    elif isinstance(space, spaces.Box):
        return actions
    low, high = bounds_of(space)
    if (outside := (actions < low) | (actions > high)).any():
        env = outside.nonzero()[0][0]
        raise ValueError(f"env {env} was given the action {actions[env]}, which is not in {space}.")
    return actions
