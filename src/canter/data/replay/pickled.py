"""From the attributes of a buffer that Stable-Baselines3 pickled to those of canter's."""

from typing import Any

import numpy as np

from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.her import HerReplayBuffer
from canter.envs.spaces import get_action_dim, get_obs_shape
from canter.envs.structure import map_space

UNUSED_IN_OLD_HER = ("replay_buffer", "_observation_keys")
_HER_OPTIONS = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict")
_OLD_NEXT = {"observation": "next_obs", "achieved_goal": "next_achieved_goal", "desired_goal": "next_desired_goal"}


def from_peer(cls: type[ReplayBuffer], saved: dict[str, Any]) -> dict[str, Any]:
    """The state of a stock buffer with the saved transitions, and whatever a subclass added.

    Its size is that of the saved arrays, so a file gets no more memory than it fills.
    """
    if "_buffer" in saved:
        saved = _from_episodes(saved)
    steps, space = np.shape(saved["rewards"]), saved["observation_space"]
    once = bool(saved.get("optimize_memory_usage"))

    def shaped(leaf: Any, array: Any) -> np.ndarray:
        return array.reshape(steps + get_obs_shape(leaf)).astype(leaf.dtype, copy=False)  # type: ignore[operator]

    observations = map_space(shaped, space, saved["observations"])
    actions = saved["actions"].reshape(*steps, get_action_dim(saved["action_space"]))
    options = {"n_envs": steps[1], "optimize_memory_usage": once, "device": "cpu"}
    options["handle_timeout_termination"] = saved.get("handle_timeout_termination", False)
    if cls._always_discounts:
        options |= {"n_steps": saved["n_steps"], "gamma": saved["gamma"]}
    if is_her := issubclass(cls, HerReplayBuffer):
        options |= {"env": None} | {name: saved[name] for name in _HER_OPTIONS}
    buffer: Any = (HerReplayBuffer if is_her else ReplayBuffer)(
        steps[0] * steps[1], space, saved["action_space"], **options
    )

    buffer.pos, buffer.full = saved["pos"], bool(saved["full"])
    if once:  # the next observations are a view of this array
        rows = buffer.size() + 1
        buffer.observations[:rows] = observations[:rows]
    else:
        buffer.observations, buffer.next_observations = (
            observations,
            map_space(shaped, space, saved["next_observations"]),
        )
    buffer.actions = actions.astype(buffer.actions.dtype, copy=False)
    for name in ("rewards", "dones", "timeouts", *["ep_start", "ep_length", "_current_ep_start", "infos"] * is_her):
        if name in saved:  # release 1.0 has no timeouts
            blank = getattr(buffer, name)
            setattr(buffer, name, saved[name].reshape(blank.shape).astype(blank.dtype, copy=False))
    if is_her:
        buffer._finished_steps = int(np.count_nonzero(buffer.ep_length))

    state = saved | buffer.__getstate__()
    if "n_steps" in saved and not cls._always_discounts:
        state |= {"n_steps": saved["n_steps"], "_n_steps_is_the_users": True}
    return state | {name: saved[name] for name in ("gamma", "alpha", "beta", "eps") if name in saved}


def _from_episodes(saved: dict[str, Any]) -> dict[str, Any]:
    """Before release 1.8, a hindsight buffer had a row for each episode. The finished ones are put end to end."""
    stored, lengths = saved["_buffer"], saved["episode_lengths"]
    count, longest = stored["reward"].shape[:2]
    for name in ("action", "done", *_OLD_NEXT, *_OLD_NEXT.values()):
        if stored[name].shape[:2] != (count, longest):
            raise ValueError(f"its {name} has the shape {stored[name].shape}, and its reward {stored['reward'].shape}")
    lengths = np.clip(lengths.reshape(count), 0, longest)
    if saved["current_idx"]:  # the episode in progress is being written over this one
        lengths[saved["pos"]] = 0
    oldest_first = np.roll(np.arange(count), -saved["pos"])
    episodes, steps = np.nonzero(np.arange(longest) < lengths[oldest_first, None])
    episodes, filled, size = oldest_first[episodes], len(steps), count * longest

    def column(values: np.ndarray) -> np.ndarray:
        result = np.zeros((size, 1, *values.shape[1:]), values.dtype)
        result[:filled, 0] = values
        return result

    def taken(name: str) -> np.ndarray:
        return column(stored[name][episodes, steps])

    infos = np.full((size, 1), {}, object)
    infos[:filled, 0] = [saved["info_buffer"][episode][step][0] for episode, step in zip(episodes, steps)]
    ends = column(steps == lengths[episodes] - 1)
    # There a time limit was stored as no end at all.
    timeouts = ends & (taken("done").reshape(size, 1) == 0)
    kept = ("observation_space", "action_space", "n_sampled_goal", "goal_selection_strategy")
    return {name: saved[name] for name in kept} | {
        "observations": {key: taken(key) for key in _OLD_NEXT},
        "next_observations": {key: taken(name) for key, name in _OLD_NEXT.items()},
        "actions": taken("action"),
        "rewards": taken("reward").reshape(size, 1),
        "dones": ends,
        "timeouts": timeouts,
        "handle_timeout_termination": saved["handle_timeout_termination"],
        "copy_info_dict": True,
        "infos": infos,
        "ep_start": column(np.arange(filled) - steps),
        "ep_length": column(lengths[episodes]),
        "_current_ep_start": np.array([filled % size]),
        "pos": filled % size,
        "full": filled == size,
    }
