"""Asking environments which actions they allow."""

import itertools
import math
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.lookup import vec_layers
from canter.envs.structure import is_nested, leaves

EXPECTED_METHOD_NAME = "action_masks"
KEEPS_FINAL_MASK = "_keeps_final_action_mask"
"""An environment with this attribute is asked for its mask at a time limit, before the reset takes it away."""
FINAL_MASK = "terminal_action_mask"
_IN_INFO = "action_mask"
_HAS_METHOD: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
"""Asked again after each reset, and not on each step: of workers, that is a round trip."""


def option_counts(space: spaces.Space) -> list[int]:
    """How many options each choice in an action has. A switch has two, off and then on, and a Box has no choices."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return space.nvec.ravel().tolist()
    if isinstance(space, spaces.MultiBinary):
        return [2] * math.prod(space.shape)
    return [count for _, leaf in leaves(space) for count in option_counts(leaf)] if is_nested(space) else []


def mask_size(space: spaces.Space) -> int:
    """The length of a mask, which has an entry for each option of each choice, end to end."""
    return sum(option_counts(space))


def checked_masks(masks: Any, space: spaces.Space, rows: int | None = None) -> np.ndarray:
    """One mask, or one for each row, as a new bool [rows, options] array in which every row allows something."""
    counts = option_counts(space)
    if not counts:
        raise ValueError(f"Action masks are for Discrete, MultiDiscrete and MultiBinary actions, not for {space}.")
    array, size = np.array(masks, bool, ndmin=2), sum(counts)
    if array.shape[1:] != (size,) and array.size in (size, size * (rows or len(array))):
        array = array.reshape(-1, size)  # such as a board, or a pair for each switch
    if array.shape not in ((1, size), (rows or len(array), size)):
        raise ValueError(f"Expected an action mask of {size} entries for each observation, not shape {array.shape}.")
    if len(counts) > 1 or len(array) > 1 or not np.count_nonzero(array):
        _check_options_remain(np.logical_or.reduceat(array, [0, *itertools.accumulate(counts[:-1])], axis=1))
    return array.repeat(rows, axis=0) if rows and len(array) != rows else array


def _check_options_remain(allows: np.ndarray) -> None:
    """`allows` is [row, choice]."""
    if np.count_nonzero(allows) == allows.size:
        return
    if not (rows := allows.any(axis=1)).all():
        raise ValueError(f"The action mask of env {rows.argmin()} allows no action. Allow one, if only to do nothing.")
    warnings.warn(
        "An action mask allows no option for one of the choices, which is therefore made at random among them all.",
        stacklevel=1,
    )


def is_masking_supported(env: Any) -> bool:
    """Whether an environment, or those of a VecEnv, has an `action_masks` method."""
    return (env.has_attr if hasattr(env, "env_method") else env.has_wrapper_attr)(EXPECTED_METHOD_NAME)


def get_action_masks(env: Any) -> np.ndarray:
    """What the `action_masks` method of an environment returns; for a VecEnv, a row for each."""
    if hasattr(env, "env_method"):
        return np.stack(env.env_method(EXPECTED_METHOD_NAME))
    return env.get_wrapper_attr(EXPECTED_METHOD_NAME)()


def read_masks(env: Any, step: Mapping[str, Any] | None = None, only: list[int] | None = None) -> np.ndarray:
    """What each environment of a VecEnv allows now: from its `action_masks()`, or its info's "action_mask".

    :param step: the `dones` and `infos` of the latest step, if there has been one since the reset.
    :param only: the environments to ask, if not all.
    """
    if not step or (has_method := _HAS_METHOD.get(env)) is None:
        has_method = _HAS_METHOD[env] = is_masking_supported(env)
    if has_method:
        masks = env.env_method(EXPECTED_METHOD_NAME, indices=only) if only else env.env_method(EXPECTED_METHOD_NAME)
    else:
        infos = getattr(vec_layers(env)[-1], "reset_infos", [{}])
        if step:
            infos = [first if done else info for first, done, info in zip(infos, step["dones"], step["infos"])]
        infos = [infos[index] for index in only] if only else infos
        if len(infos) < (len(only) if only else env.num_envs) or not all(_IN_INFO in info for info in infos):
            raise ValueError(
                f'Masking needs an environment with an action_masks() method, or with "{_IN_INFO}" in every info. '
                "To do without, pass use_masking=False."
            )
        masks = [info[_IN_INFO] for info in infos]
    space, rows = env.action_space, len(only) if only else env.num_envs
    if type(space) is spaces.Discrete:
        array, size = np.array(masks, bool), int(space.n)
        if array.shape == (rows, size) and bytes(size) not in array.tobytes():  # so no row is all False
            return array  # what the checks come to, in a fifth of their time
    return checked_masks(masks, space, rows)


def told_by(step: Mapping[str, Any]) -> dict[str, Any]:
    """As much of a step as `read_masks` needs."""
    infos = [{_IN_INFO: info[_IN_INFO]} if _IN_INFO in info else {} for info in step["infos"]]
    return {"dones": step["dones"], "infos": infos}


def keep_final_masks(env: Any) -> None:
    """Has the environments of a VecEnv report the mask of the state in which a time limit stops them."""
    if is_masking_supported(env):
        env.set_attr(KEEPS_FINAL_MASK, True)


def final_mask(info: Mapping[str, Any]) -> np.ndarray | bool:
    """What was allowed in an episode's last state. True stands for everything, and where it ended, nothing reads it."""
    if not info.get("TimeLimit.truncated"):
        return True
    mask = info.get(FINAL_MASK, info.get(_IN_INFO))
    if mask is None:
        warnings.warn(
            "This VecEnv does not tell which actions were allowed when a time limit ended an episode, so the value of "
            f'that state counts them all. Put the mask in the last info, as "{_IN_INFO}".',
            stacklevel=2,
        )
    return True if mask is None or not np.any(mask) else np.asarray(mask, bool).ravel()
