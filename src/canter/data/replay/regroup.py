"""Dealing a buffer's steps out to another number of environments."""

import copy
from typing import Any

import numpy as np

from canter.data.replay.frames import Stacks
from canter.envs.keyed import flat_key
from canter.envs.structure import leaf_at, leaves
from canter.replay.tree import leaves_of, map_leaves

_KEPT = (
    *("n_steps", "gamma", "alpha", "beta", "eps", "progress_remaining", "handle_timeout_termination"),
    *("_n_steps_given", "_runtime", "_noise"),
)


def regroup(old: Any, n_envs: int, base: type[Any]) -> Any:
    """Joins the environments' histories end to end, and cuts that into `n_envs` parts. Each join ends an episode.

    :param base: `ReplayBuffer`, whose methods are used so that a subclass's do not see the steps a second time.
    """
    new = _empty_like(old, n_envs, base)
    count = old._drawable_rows()[1]
    length = min(count * old.n_envs // n_envs, new.buffer_size - bool(new.optimize_memory_usage))
    order = np.arange(count * old.n_envs)[count * old.n_envs - length * n_envs :].reshape(n_envs, length).T
    envs, ages = np.divmod(order, max(count, 1))
    rows = (old.pos - count + ages) % old.buffer_size
    cut = (old.dones[rows, envs] == 0) & ((ages == count - 1) | (np.arange(length) == length - 1)[:, None])

    for places in zip(rows, envs):
        obs, next_obs = map_leaves(lambda array, at=places: array[at], (old.observations, old.next_observations))  # type: ignore[misc]
        masks = {name: getattr(old, name)[places] for name in ("action_masks", "next_action_masks") if old._keeps_masks}
        base.add(new, obs, next_obs, old.actions[places], old.rewards[places], old.dones[places], [{}], **masks)
    new.timeouts[:length] = np.where(cut, 1, old.timeouts[rows, envs])
    new._carry_over(old, rows, envs)
    if (priorities := new._priority_trees) is not None:
        new.sampler_state()
        kept, priorities.sums[0] = old.get_priorities()[rows, envs].ravel(), old._priority_trees.sums[0]
        priorities.leaves[: len(kept)] = np.where(kept > 0, kept, priorities.sums[0])
        priorities.refresh(0, priorities.count)
    return new


def _empty_like(old: Any, n_envs: int, base: type[Any]) -> Any:
    parts = {flat_key(path): leaf_at(old.observations, path) for path, _ in leaves(old.observation_space)}
    options = {
        "frame_stack": {key: part.stack for key, part in parts.items() if isinstance(part, Stacks)},
        "prioritized": old._priority_trees is not None,
        "masked": old._keeps_masks,
    }
    new, spaces = copy.copy(old), (old.observation_space, old.action_space)
    base.__init__(new, old.buffer_size * old.n_envs, *spaces, old.device, n_envs, old.optimize_memory_usage, **options)
    vars(new).update({name: getattr(old, name) for name in _KEPT})
    new._carry_over(old, *np.zeros((2, 0, n_envs), np.int64))
    for name, value in vars(new).items():
        if value is vars(old).get(name) and any(isinstance(leaf, np.ndarray) for leaf in leaves_of(value)):
            raise ValueError(
                f"This {type(old).__name__} is for {old.n_envs} environments, and its `{name}` cannot be rearranged "
                f"for {n_envs}. Use the same number of environments, or a new buffer."
            )
    return new
