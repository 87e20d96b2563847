"""Demonstrated decisions, in the form in which a policy learns from them."""

import itertools
import warnings
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from canter.demonstrations import Demonstrations
from canter.envs.masks import option_counts
from canter.envs.structure import leaf_at, leaves
from canter.nets.actions import centre_and_radius

PAST_THE_END = -1


class Examples(NamedTuple):
    observations: Any
    """`[row, ...]`, nested like the space, and not scaled by any `VecNormalize`."""
    targets: tuple[np.ndarray, ...]
    """For each leaf of the action space, `[row, entry]`."""
    masks: np.ndarray | None
    windows: np.ndarray
    """`[window, time]`: the rows of consecutive decisions, and then `PAST_THE_END`. Without memory, `time` is 1."""


def examples_of(policy: Any, demonstrations: Demonstrations, sequence_length: int, masked: bool) -> Examples:
    """:param masked: whether the policy acts under masks. If not, it has to learn what is forbidden."""
    steps, space = demonstrations.transitions(), policy.action_space
    targets, masks = targets_of(policy, steps.actions), steps.action_masks if masked else None
    if masks is not None and (forbidden := allow_chosen(space, targets, masks)).any():
        episode = np.count_nonzero(steps.episode_starts[: forbidden.argmax() + 1]) - 1
        warnings.warn(
            f"In {demonstrations.name}, {forbidden.sum()} actions are forbidden by their own masks, the first in "
            f"episode {episode}. They are cloned as if they were allowed.",
            stacklevel=4,
        )
    return Examples(steps.observations, targets, masks, windows_of(demonstrations.lengths, sequence_length))


def windows_of(lengths: np.ndarray, length: int) -> np.ndarray:
    """Cuts episodes that lie end to end. No window spans two."""
    ends = np.cumsum(lengths)
    if length == 1:
        return np.arange(ends[-1])[:, None]
    firsts = [np.arange(end - count, end, length) for end, count in zip(ends, lengths)]
    rows = np.concatenate(firsts)[:, None] + np.arange(length)
    return np.where(rows < np.repeat(ends, [*map(len, firsts)])[:, None], rows, PAST_THE_END)


def output_limit(policy: Any) -> float | None:
    """The size of the policy's output that stands for a Box's bound; None if it has the environment's own units."""
    return 1.0 if policy.squash_output and isinstance(policy.action_space, spaces.Box) else policy.action_limit


def targets_of(policy: Any, actions: Any) -> tuple[np.ndarray, ...]:
    """Undoes `to_env_actions`."""
    targets, limit = [], output_limit(policy)
    for path, leaf in leaves(policy.action_space):
        values = np.asarray(leaf_at(actions, path))
        values = values.reshape(len(values), -1)
        if isinstance(leaf, spaces.Box):
            values = values.clip(leaf.low.ravel(), leaf.high.ravel())
            if limit:
                centre, radius = (each.ravel() for each in centre_and_radius(leaf))
                values = (values - centre) / np.where(radius > 0, radius, 1) * limit
        targets.append(values.astype(np.float32 if isinstance(leaf, spaces.Box | spaces.MultiBinary) else np.int64))
    return tuple(targets)


def allow_chosen(space: spaces.Space, targets: tuple[np.ndarray, ...], masks: np.ndarray) -> np.ndarray:
    """Has `masks` allow each row's action, whose loss would else be enormous. Returns the rows that it forbade."""
    choices = [
        values.astype(np.int64) - np.ravel(getattr(leaf, "start", 0))
        for values, (_, leaf) in zip(targets, leaves(space))
        if not isinstance(leaf, spaces.Box)
    ]
    options = np.concatenate(choices, axis=1) + np.array([0, *itertools.accumulate(option_counts(space)[:-1])])
    forbidden = ~np.take_along_axis(masks, options, axis=1).all(axis=1)
    np.put_along_axis(masks, options, True, axis=1)
    return np.asarray(forbidden)
