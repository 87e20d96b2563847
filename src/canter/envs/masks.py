"""Asking environments which Discrete actions they allow."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.envs.lookup import vec_layers

KEEPS_FINAL_MASK = "_keeps_final_action_mask"
"""An environment with this attribute is asked for its mask at a time limit, before the reset takes it away."""
FINAL_MASK = "terminal_action_mask"
_IN_INFO = "action_mask"


def checked_masks(masks: Any, space: spaces.Space, rows: int | None = None) -> np.ndarray:
    """One mask, or one for each row, as a new bool [rows, actions] array in which every row allows something."""
    if not isinstance(space, spaces.Discrete):
        raise ValueError(f"Action masks are for Discrete actions, not for {space}.")
    array = np.array(masks, bool, ndmin=2)
    if array.shape not in ((1, space.n), (rows or len(array), space.n)):
        raise ValueError(f"Expected an action mask of {space.n} entries for each observation, not shape {array.shape}.")
    if not (allows := array.any(axis=1)).all():
        raise ValueError(f"The action mask of env {allows.argmin()} allows no action, though its episode is not over.")
    return array.repeat(rows, axis=0) if rows and len(array) != rows else array


def read_masks(env: Any, step: Mapping[str, Any] | None = None) -> np.ndarray:
    """What each environment of a VecEnv allows now: from its `action_masks()`, or its info's "action_mask".

    :param step: the `dones` and `infos` of the latest step, if there has been one since the reset.
    """
    infos = getattr(vec_layers(env)[-1], "reset_infos", [{}])
    if step:
        infos = [first if done else info for first, done, info in zip(infos, step["dones"], step["infos"])]
    try:
        masks = env.env_method("action_masks")
    except AttributeError as error:
        if "action_masks" not in str(error):
            raise
        if len(infos) < env.num_envs or not all(_IN_INFO in info for info in infos):
            raise ValueError(
                f'Masking needs an environment with an action_masks() method, or with "{_IN_INFO}" in every info.'
            ) from None
        masks = [info[_IN_INFO] for info in infos]
    return checked_masks(masks, env.action_space, env.num_envs)


def keep_final_masks(env: Any) -> None:
    """Has the environments of a VecEnv report the mask of the state in which a time limit stops them."""
    if env.has_attr("action_masks"):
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
