"""One episode, and the checks that make its arrays agree with their spaces and with one another."""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.demonstrations.errors import DemonstrationError
from canter.envs.masks import mask_size
from canter.envs.spaces import ARRAY_SPACES
from canter.envs.structure import describe, leaf_at, leaves, nest
from canter.errors import shown


class Episode(NamedTuple):
    """`observations` and `actions` are nested in dicts and tuples as their spaces are."""

    observations: Any
    """`[step + 1, ...]`, as the environment gave them."""
    actions: Any
    """`[step, ...]`, as the environment takes them."""
    rewards: np.ndarray
    """`[step]`."""
    terminated: bool = False
    """Whether it reached an end. If not, it was cut short and its last state is still worth something."""
    action_masks: np.ndarray | None = None
    """bool `[step + 1, option]`: true where allowed. The last row may be left out."""


def check_space(space: Any, root: str) -> None:
    for path, leaf in leaves(space):
        if not isinstance(leaf, ARRAY_SPACES):
            raise DemonstrationError(
                f"{describe(path, root)} is {shown(leaf)}. Demonstrations hold Gymnasium's Box, Discrete, "
                "MultiDiscrete and MultiBinary, alone or inside Dict and Tuple"
            )


def checked_episode(episode: Episode, observation_space: spaces.Space, action_space: spaces.Space) -> Episode:
    """With arrays of the spaces' dtypes, which are the caller's own where they needed no change."""
    rewards = _numbers(episode.rewards, "rewards")
    if rewards.ndim == 0 or rewards.size != len(rewards) or not rewards.size:
        raise DemonstrationError(f"rewards has shape {rewards.shape}, and needs a number for each of 1 or more steps")
    steps = len(rewards)
    return Episode(
        _checked(episode.observations, observation_space, steps + 1, "observations"),
        _checked(episode.actions, action_space, steps, "actions"),
        _checked(rewards, _REWARD, steps, "rewards"),
        bool(episode.terminated),
        None if episode.action_masks is None else _checked_masks(episode.action_masks, action_space, steps),
    )


_REWARD = spaces.Box(-np.inf, np.inf, (), np.float32)


def _numbers(values: Any, where: str) -> np.ndarray:
    try:
        array = np.asarray(values)
    except ValueError:
        raise DemonstrationError(f"{where} has rows of different shapes") from None
    if array.dtype.kind not in "fiub":
        raise DemonstrationError(f"{where} holds {array.dtype}, and should hold numbers")
    return array


def _checked(values: Any, space: spaces.Space, rows: int, root: str) -> Any:
    parts = []
    for path, leaf in leaves(space):
        where = describe(path, root)
        try:
            part = leaf_at(values, path)
        except (LookupError, TypeError):
            raise DemonstrationError(f"{where} is missing") from None
        parts.append(_checked_leaf(_numbers(part, where), leaf, rows, where))
    return nest(space, parts)


def _checked_leaf(array: np.ndarray, leaf: Any, rows: int, where: str) -> np.ndarray:
    shape = (rows, *leaf.shape)
    if array.shape != shape:
        if array.shape[:1] != (rows,) or array.size != rows or math.prod(leaf.shape) != 1:
            raise DemonstrationError(f"{where} has shape {array.shape}, and should have {shape}")
        array = array.reshape(shape)
    with np.errstate(all="ignore"):
        cast = array.astype(leaf.dtype, copy=False)
    if leaf.dtype.kind == "f":
        _require(np.isfinite(cast), array, where, "is not a finite number")
        return cast
    if cast is not array:
        _require(cast == array, array, where, f"is not a value of {leaf.dtype}")
    if not isinstance(leaf, spaces.Box):
        count = 2 if isinstance(leaf, spaces.MultiBinary) else leaf.n if hasattr(leaf, "n") else leaf.nvec
        start = getattr(leaf, "start", 0)
        _require((cast >= start) & (cast <= start + (count - 1)), array, where, f"is outside {leaf}")
    return cast


def _require(is_right: np.ndarray, array: np.ndarray, where: str, fault: str) -> None:
    if not is_right.all():
        place = np.unravel_index(is_right.argmin(), is_right.shape)
        raise DemonstrationError(f"{where} has {array[place]} at step {place[0]}, which {fault}")


def _checked_masks(given: Any, space: spaces.Space, steps: int) -> np.ndarray:
    masks, size = _numbers(given, "action_masks").astype(bool, copy=False), mask_size(space)
    if not size or masks.shape not in ((steps, size), (steps + 1, size)):
        raise DemonstrationError(
            f"action_masks has shape {masks.shape}, but there are {steps} steps and the actions have {size} options"
        )
    return masks if len(masks) > steps else np.concatenate([masks, np.ones((1, size), bool)])
