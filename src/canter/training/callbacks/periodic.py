"""Callbacks that act every so many steps."""

import os
from typing import Any

from canter.training.callbacks.base import BaseCallback, ConvertCallback, EventCallback, Locals


class CheckpointCallback(BaseCallback):
    """Saves the model as `{name_prefix}_{timesteps}_steps.zip`.

    Args:
        save_freq: Calls between saves. A call covers one step of every environment.
        save_path: The folder, which is made if need be.
        name_prefix: How each file's name begins.
        save_replay_buffer: Also save the replay buffer, if the model has one.
        save_vecnormalize: Also save the `VecNormalize` statistics, if the model has them.
        verbose: At 2, each file's name is printed.
    """

    _reads_locals = False

    def __init__(
        self,
        save_freq: int,
        save_path: str | os.PathLike[str],
        name_prefix: str = "rl_model",
        save_replay_buffer: bool = False,
        save_vecnormalize: bool = False,
        verbose: int = 0,
    ) -> None:
        super().__init__(verbose)
        if save_freq == 0:
            raise ValueError("save_freq is 0. If it is divided by the number of environments, use max(..., 1).")
        self.save_freq = save_freq
        self.save_path = save_path
        self.name_prefix = name_prefix
        self.save_replay_buffer = save_replay_buffer
        self.save_vecnormalize = save_vecnormalize

    def _init_callback(self) -> None:
        if self.save_path:
            os.makedirs(self.save_path, exist_ok=True)

    def _checkpoint_path(self, checkpoint_type: str = "", extension: str = "") -> str:
        name = f"{self.name_prefix}_{checkpoint_type}{self.num_timesteps}_steps"
        return os.path.join(self.save_path, f"{name}.{extension}")

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq:
            return True
        model = self.model
        saves = [("model", model.save, self._checkpoint_path(extension="zip"))]
        if self.save_replay_buffer and getattr(model, "replay_buffer", None) is not None:
            saves.append(("replay buffer", model.save_replay_buffer, self._checkpoint_path("replay_buffer_", "pkl")))
        if self.save_vecnormalize and (normalizer := model.get_vec_normalize_env()) is not None:
            saves.append(("VecNormalize", normalizer.save, self._checkpoint_path("vecnormalize_", "pkl")))
        for _, save, path in reversed(saves):  # the model last, so that one which is there has all that goes with it
            save(path)
        for what, _, path in saves:
            if self.verbose >= 2:
                print(f"Saved {what} checkpoint to {path}")
        return True


class EveryNTimesteps(EventCallback):
    """Steps `callback` whenever `n_steps` more timesteps, counted over all environments, have passed."""

    _reads_locals = False

    def __init__(self, n_steps: int, callback: Any) -> None:
        super().__init__(callback)
        self.n_steps = n_steps
        self.last_time_trigger = 0

    def init_callback(self, model: Any) -> None:
        if model.num_timesteps < self.last_time_trigger:  # a new `learn` has restarted the count
            self.last_time_trigger = model.num_timesteps
        super().init_callback(model)

    def _on_step(self) -> bool:
        if self.num_timesteps < self.last_time_trigger + self.n_steps:
            return True
        self.last_time_trigger = self.num_timesteps
        return self._on_event()


class LogEveryNTimesteps(EveryNTimesteps):
    """Has the model write its logs every `n_steps` timesteps. Pair it with `learn(log_interval=None)`."""

    _reads_locals = False

    def __init__(self, n_steps: int) -> None:
        super().__init__(n_steps, ConvertCallback(self._log_data))
        self.callback._reads_locals = False  # it calls this object alone, whose class answers for it

    def _log_data(self, _locals: Locals, _globals: dict[str, Any]) -> bool:
        self.model.dump_logs()
        return True
