"""Demonstrations as an off-policy model's experience."""

from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.collecting.actor import as_stored
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.variants import DictReplayBuffer
from canter.demonstrations.errors import DemonstrationError
from canter.demonstrations.files import as_demonstrations
from canter.envs.structure import is_nested, map_space


def to_replay_buffer(source: Any, buffer: ReplayBuffer | None = None, **buffer_kwargs: Any) -> ReplayBuffer:
    """Adds every step to `buffer`, or to a new one of just the right size, with Box actions scaled to [-1, 1].

    :param source: anything that `as_demonstrations` takes.
    :param buffer: such as `model.replay_buffer`. It must be for one environment, and have room.
    :param buffer_kwargs: for the new buffer, such as `n_steps`, `gamma`, `masked` or a larger `buffer_size`.
    """
    if buffer is None:
        demos = as_demonstrations(source)
        if demos.layout == "guessed":
            raise DemonstrationError(
                f"{demos.name} does not say what its spaces are. Pass a buffer, or "
                "as_demonstrations(source, env.observation_space, env.action_space)."
            )
        kind = DictReplayBuffer if is_nested(demos.observation_space) else ReplayBuffer
        size = buffer_kwargs.pop("buffer_size", demos.n_steps + bool(buffer_kwargs.get("optimize_memory_usage")))
        buffer = kind(size, demos.observation_space, demos.action_space, **buffer_kwargs)
    elif buffer_kwargs:
        raise TypeError(f"{', '.join(buffer_kwargs)} is for a new buffer, and one was given.")
    else:
        demos = as_demonstrations(source, buffer.observation_space, buffer.action_space)
    if buffer.n_envs != 1:
        raise DemonstrationError(f"Demonstrations go in a buffer for one environment, not for {buffer.n_envs}.")
    if demos.n_steps > (room := buffer.buffer_size - buffer.size()):
        raise DemonstrationError(
            f"There are {demos.n_steps:,} steps in {demos.name}, and the replay buffer has room for {room:,}. "
            "Raise buffer_size."
        )
    buffer.end_episodes()
    for episode in demos.episodes:
        _add(buffer, episode)
    return buffer


def _add(buffer: ReplayBuffer, episode: Any) -> None:
    def seen(step: int) -> Any:
        return map_space(lambda _, rows: rows[step : step + 1], buffer.observation_space, episode.observations)

    actions, last = as_stored(buffer.action_space, episode.actions), len(episode.rewards) - 1
    if isinstance(buffer.action_space, spaces.Box):
        actions = actions.clip(-1, 1)
    masks, before = episode.action_masks if buffer.masked else None, seen(0)
    for step, reward in enumerate(episode.rewards):
        after, is_last = seen(step + 1), step == last
        info = {"TimeLimit.truncated": True} if is_last and not episode.terminated else {}
        more = {} if masks is None else {"action_masks": masks[step], "next_action_masks": masks[step + 1]}
        buffer.add(before, after, actions[step], reward, np.array([is_last]), [info], **more)
        before = after
