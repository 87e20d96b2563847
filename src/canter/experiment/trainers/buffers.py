"""Learning from a replay buffer that is not the model's own, or from all of one at once."""

import os
from typing import Any

import numpy as np

from canter.data.buffers import overridden
from canter.data.collecting import VectorReplayBuffer
from canter.data.replay import ReplayBuffer
from canter.demonstrations import Demonstrations
from canter.envs.spaces import check_for_correct_spaces
from canter.training.hyper import discount_value


def given_buffer(collector: Any) -> Any:
    """The collector's buffer, unless that is the default one, which has room for just the latest step."""
    buffer = getattr(collector, "buffer", None)
    return None if isinstance(buffer, VectorReplayBuffer) and buffer.maxsize == buffer.buffer_num else buffer


def is_dataset(given: Any) -> bool:
    """Minari's datasets are known by a method, since Minari may not be installed."""
    if isinstance(given, list | tuple):
        return bool(given) and all(map(is_dataset, given))
    return isinstance(given, str | os.PathLike | Demonstrations) or hasattr(given, "iterate_episodes")


def new_buffer(model: Any, size: int, n_envs: int) -> Any:
    """An empty replay buffer with the model's other options."""
    state = vars(model)
    own = {name: state[name] for name in ("buffer_size", "n_envs")}
    state.update(buffer_size=size, n_envs=n_envs)
    try:
        return model._make_buffer()
    finally:
        state.update(own)


def check_buffer(model: Any, buffer: Any, takes_all_data: bool) -> None:
    """Raises unless the model can learn from it as its options say."""
    if not (hasattr(buffer, "sample") and hasattr(buffer, "observation_space")) or hasattr(buffer, "returns"):
        raise TypeError(f"{type(model).__name__} learns from a replay buffer, not from a {type(buffer).__name__}.")
    check_for_correct_spaces(buffer, model.observation_space, model.action_space)
    if takes_all_data and (not isinstance(buffer, ReplayBuffer) or overridden(buffer, "sample", "_get_samples")):
        raise ValueError(f"batch_size=None cannot be honoured: {type(buffer).__name__} draws its own batches.")
    if takes_all_data and (buffer.prioritized or hasattr(buffer, "her_ratio")):
        raise ValueError("batch_size=None cannot be honoured: priorities and hindsight need batches that are drawn.")
    if buffer is model.replay_buffer:
        return
    for option, feature in (("prioritized_replay", "prioritized"), ("use_masking", "masked")):
        if getattr(model, option) and not getattr(buffer, feature, False):
            raise ValueError(f"The model has {option}=True, so its buffer must be made with {feature}=True.")
    if model.n_steps != 1 and (steps := getattr(buffer, "n_steps", None)) not in (1, model.n_steps):
        raise ValueError(f"The model has n_steps={model.n_steps}, and the buffer has n_steps={steps}.")


def give_buffer(model: Any, buffer: Any) -> None:
    """Makes it the model's, with the model's discount and any n-step returns."""
    if buffer is model.replay_buffer:
        return
    model.replay_buffer, buffer.device = buffer, model.device
    if isinstance(buffer, ReplayBuffer) and not buffer._n_steps_is_the_users:
        buffer.n_steps = max(buffer.n_steps, model.n_steps)
        buffer.gamma = discount_value("gamma", model.gamma, model._current_progress_remaining)


class WholeBuffer:
    """To an update it is the model's replay buffer, but each batch has every transition once.

    :param is_filling: whether transitions are being added.
    """

    def __init__(self, model: Any, is_filling: bool) -> None:
        self._model, self._is_filling = model, is_filling

    @property
    def grows(self) -> bool:
        """If so, each batch has a new shape, and a program for it would be used once."""
        return self._is_filling and not self._model.replay_buffer.full

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model.replay_buffer, name)

    def sampler(self) -> str:
        return "each batch is the whole replay buffer"

    def sample(self, batch_size: int, env: Any = None) -> Any:
        buffer = self._model.replay_buffer
        first, count = buffer._drawable_rows()
        rows, envs = np.divmod(np.arange(count * buffer.n_envs), buffer.n_envs)
        return buffer._finished(buffer._gathered((rows + first) % buffer.buffer_size, envs, env), env)
