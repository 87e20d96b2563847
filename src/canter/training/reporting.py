"""A model's logger, and the statistics of episodes that go into it."""

import time
import warnings
from typing import Any

import numpy as np

from canter.log.logger import Logger, configure_logger


def safe_mean(arr: Any) -> float:
    """The mean, or NaN without a warning if there is nothing to average."""
    return float(np.mean(arr)) if len(arr) else float("nan")


class Reporting:
    """A part of `BaseAlgorithm`."""

    verbose: int
    num_timesteps: int
    _num_timesteps_at_start: int
    start_time: int
    ep_info_buffer: Any
    ep_success_buffer: Any
    _runtime: Any
    _logger: Logger

    @property
    def logger(self) -> Logger:
        try:
            return self._logger
        except AttributeError:
            self._logger = configure_logger(self.verbose)
            return self._logger

    def set_logger(self, logger: Logger) -> None:
        """Logs to `logger` from now on, whatever `verbose` and `tensorboard_log` say."""
        self._logger, self._custom_logger = logger, True

    def _update_info_buffer(self, infos: list[dict[str, Any]], dones: np.ndarray | None = None) -> None:
        """Keeps the statistics of the episodes that have just ended."""
        for index, info in enumerate(infos):
            if "episode" in info and info["episode"] is not None:
                self.ep_info_buffer.append(info["episode"])
                self._runtime.count_episode(info["episode"])
            if "is_success" in info and info["is_success"] is not None and dones is not None and dones[index]:
                self.ep_success_buffer.append(info["is_success"])

    def dump_logs(self) -> None:
        """Records episode statistics and timings, and writes out everything recorded."""
        logger, seconds = self.logger, max((time.time_ns() - self.start_time) / 1e9, 1e-9)
        if self.ep_info_buffer and self.ep_info_buffer[0]:
            for key, name in (("r", "rollout/ep_rew_mean"), ("l", "rollout/ep_len_mean")):
                logger.record(name, safe_mean([episode[key] for episode in self.ep_info_buffer]))
        if self.ep_success_buffer:
            logger.record("rollout/success_rate", safe_mean(self.ep_success_buffer))
        logger.record("time/fps", int((self.num_timesteps - self._num_timesteps_at_start) / seconds))
        logger.record("time/time_elapsed", int(seconds), exclude="tensorboard")
        logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        logger.dump(step=self.num_timesteps)

    def _dump_logs(self, *args: Any) -> None:
        warnings.warn("_dump_logs() is now called dump_logs().", DeprecationWarning, stacklevel=2)
        self.dump_logs(*args)
