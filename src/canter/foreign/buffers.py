"""Replay buffers and VecNormalize's statistics as the pickles that Stable-Baselines3 opens."""

import warnings
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.data.replay import HerReplayBuffer, ReplayBuffer
from canter.envs.normalize import detached_normalization, normalization_as_data, warn_of_unsaved_scaling
from canter.envs.normalize_variants import departures, tracked
from canter.envs.structure import map_space
from canter.foreign.pickler import NotInPeerError, Theirs, check_spaces, dump, is_ours
from canter.store.archive import writing
from canter.store.paths import PathOrFile, path_for_saving

_OF_A_BUFFER = ("buffer_size", "observation_space", "action_space", "obs_shape", "action_dim", "pos", "full", "n_envs")
_ARRAYS = ("actions", "rewards", "dones", "timeouts")
_OF_HINDSIGHT = ("n_sampled_goal", "goal_selection_strategy", "copy_info_dict", "her_ratio", "infos", "ep_start")
_OF_STATISTICS = ("observation_space", "action_space", "num_envs", "training", "norm_obs", "norm_reward", "clip_obs")
_OF_STATISTICS += ("clip_reward", "gamma", "epsilon", "norm_obs_keys", "ret_rms", "obs_rms", "old_reward")  # type: ignore[assignment]


def write_buffer(buffer: ReplayBuffer, path: PathOrFile) -> None:
    """Writes every observation in full, however the buffer stores them. Raises `NotInPeerError` like `write_model`."""
    check_spaces(space := buffer.observation_space, buffer.action_space)
    is_dict, is_hindsight = isinstance(space, spaces.Dict), isinstance(buffer, HerReplayBuffer)
    if not is_ours(type(buffer)):
        raise NotInPeerError(f"Only canter's own buffers can be converted, and this is a {type(buffer).__name__}.")
    lacking = {"priorities": buffer.prioritized, "action masks": buffer.masked}
    lacking["n_steps with Dict observations"] = is_dict and buffer.n_steps > 1
    if names := [name for name, is_used in lacking.items() if is_used]:
        raise NotInPeerError(f"Stable-Baselines3's buffers cannot have {', or '.join(names)}.")

    state = {name: getattr(buffer, name) for name in (*_OF_A_BUFFER, "handle_timeout_termination")}
    state |= {"device": torch.device("cpu"), "optimize_memory_usage": False}
    shift = 0
    if buffer.optimize_memory_usage and buffer.full and not is_hindsight:
        # The oldest row has lost its observation. It goes last, where it is not sampled.
        shift, state["pos"], state["full"] = -buffer.pos - 1, buffer.buffer_size - 1, False

    def rows(array: Any) -> np.ndarray:
        return np.roll(np.asarray(array), shift, 0) if shift else np.asarray(array)

    state |= {name: rows(getattr(buffer, name)) for name in _ARRAYS}
    for name in ("observations", "next_observations"):
        state[name] = map_space(lambda _, part: rows(part), space, getattr(buffer, name))
    kind = "DictReplayBuffer" if is_dict else "ReplayBuffer"
    if is_hindsight:
        kind = "HerReplayBuffer"
        state |= {name: getattr(buffer, name) for name in (*_OF_HINDSIGHT, "ep_length", "_current_ep_start")}
    elif buffer.n_steps > 1:
        kind, state["n_steps"], state["gamma"] = "NStepReplayBuffer", buffer.n_steps, buffer.gamma
    with writing(path_for_saving(path, "pkl")) as file:
        dump(Theirs(kind, state), file)


def write_statistics(wrapper: Any, path: PathOrFile) -> None:
    """Writes a VecNormalize to exactly this path. Raises `NotInPeerError` like `write_model`."""
    check_spaces(wrapper.observation_space)
    detached = detached_normalization(normalization_as_data(wrapper), wrapper.action_space)
    attributes = vars(detached)
    if attributes["action_space"] is None:
        raise NotInPeerError(
            "Stable-Baselines3's VecNormalize needs an action space, which this file does not hold. Load and save it "
            "again, or convert the model that was trained under it."
        )
    if "_left_out" in attributes:
        warn_of_unsaved_scaling(attributes["_left_out"])
    if lost := [f"{name}={value!r}" for name, value in departures(detached).items() if name != "norm_init_count"]:
        warnings.warn(
            f"Stable-Baselines3's VecNormalize has no {', '.join(lost)}. It scales as an evaluation does here, "
            "but further training updates the statistics in its own way.",
            stacklevel=2,
        )
    for _, statistics in [*tracked(detached), ((), detached.ret_rms)]:
        vars(statistics).pop("per_env", None)
    state = {name: attributes[name] for name in _OF_STATISTICS if name in attributes}
    if isinstance(space := state["observation_space"], spaces.Dict):
        state["obs_spaces"] = space.spaces
    with writing(path) as file:
        dump(Theirs("VecNormalize", state), file)
