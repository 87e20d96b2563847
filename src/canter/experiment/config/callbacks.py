"""The RL Zoo's callbacks that a config file can name."""

import os
from pathlib import Path
from typing import Any

from canter.log.tensorboard_format import TensorBoardOutputFormat
from canter.training.callbacks import BaseCallback


class SaveVecNormalizeCallback(BaseCallback):
    """Saves the model's VecNormalize, if it has one, in the folder `save_path` on every `save_freq`th call.

    :param name_prefix: keep each, as PREFIX_STEP_steps.pkl. Otherwise each replaces vecnormalize.pkl.
    """

    _reads_locals = False

    def __init__(
        self, save_freq: int, save_path: str | os.PathLike[str], name_prefix: str | None = None, verbose: int = 0
    ) -> None:
        super().__init__(verbose)
        if save_freq < 1:
            raise ValueError(f"save_freq must be at least 1, not {save_freq}.")
        self.save_freq, self.save_path, self.name_prefix = save_freq, save_path, name_prefix

    def _on_step(self) -> bool:
        if self.n_calls % self.save_freq or (statistics := self.model.get_vec_normalize_env()) is None:
            return True
        stem = "vecnormalize" if self.name_prefix is None else f"{self.name_prefix}_{self.num_timesteps}_steps"
        Path(self.save_path).mkdir(parents=True, exist_ok=True)
        statistics.save(file := Path(self.save_path, f"{stem}.pkl"))
        if self.verbose >= 2:
            print(f"Saved the statistics to {file}")
        return True


class RawStatisticsCallback(BaseCallback):
    """Writes each episode's return and length to TensorBoard, against the total length of all that have ended."""

    _not_state = (*BaseCallback._not_state, "_board")
    _board: Any

    def __init__(self, verbose: int = 0) -> None:
        super().__init__(verbose)
        self._steps_in_episodes = 0

    def _init_callback(self) -> None:
        boards = [one for one in self.logger.output_formats if isinstance(one, TensorBoardOutputFormat)]
        if not boards:
            raise ValueError("RawStatisticsCallback writes to TensorBoard, so it needs tensorboard_log.")
        self._board = boards[-1]

    def _on_step(self) -> bool:
        for episode in (info["episode"] for info in self.locals["infos"] if "episode" in info):
            self._steps_in_episodes += episode["l"]
            values = {"raw/rollouts/episodic_return": episode["r"], "raw/rollouts/episodic_length": episode["l"]}
            self._board.write(values, dict.fromkeys(values, ()), self._steps_in_episodes)
        return True
