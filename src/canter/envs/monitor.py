"""Recording the return, length and time of each episode of one environment."""

import csv
import json
import os
import time
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from canter.envs.contract import bad_step, checked_reset, require_gymnasium
from canter.log.monitor_files import MONITOR_SUFFIX


class ResultsWriter:
    """Writes a monitor file: a `#` line of JSON, then CSV with the columns r, l, t and `extra_keys`.

    :param filename: a file, which gains the suffix `.monitor.csv` if it lacks it, or an existing folder.
    :param header: what goes in the first line.
    :param override_existing: start the file again; otherwise rows are added to it.
    """

    def __init__(
        self,
        filename: str | os.PathLike = "",
        header: dict[str, Any] | None = None,
        extra_keys: tuple[str, ...] = (),
        override_existing: bool = True,
    ) -> None:
        name = os.fspath(filename)
        if not name.endswith(MONITOR_SUFFIX):
            name = os.path.join(name, MONITOR_SUFFIX) if os.path.isdir(name) else f"{name}.{MONITOR_SUFFIX}"
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.file_handler = path.open("w" if override_existing else "a", newline="", encoding="utf-8")
        self.logger = csv.DictWriter(self.file_handler, ["r", "l", "t", *extra_keys])
        if self.file_handler.tell() == 0:
            self.file_handler.write("#" + json.dumps(header or {}) + "\n")
            self.logger.writeheader()
            self.file_handler.flush()

    def write_row(self, epinfo: dict[str, Any]) -> None:
        """Add an episode, visible to readers at once."""
        self.logger.writerow(epinfo)
        self.file_handler.flush()

    def close(self) -> None:
        """Close the file."""
        self.file_handler.close()


def episode_record(total: float, length: int, elapsed: float, info: dict[str, Any], keywords: tuple[str, ...]) -> dict:
    """What goes in `info["episode"]` when an episode ends."""
    missing = [key for key in keywords if key not in info]
    if missing:
        raise KeyError(f"info_keywords asks for {missing}, but the episode's last info has only {list(info)}.")
    return {"r": round(total, 6), "l": length, "t": round(elapsed, 6), **{key: info[key] for key in keywords}}


class Monitor(gym.Wrapper):
    """Adds `info["episode"] = {"r": return, "l": length, "t": seconds since creation}` to each episode's last step.

    :param filename: where to write the episodes too; see `ResultsWriter`.
    :param allow_early_resets: if False, a reset in the middle of an episode is an error.
    :param reset_keywords: arguments of `reset` to record with each episode.
    :param info_keywords: entries of the last info to record with each episode.
    :param override_existing: start the file again; otherwise rows are added to it.
    """

    EXT = MONITOR_SUFFIX

    def __init__(
        self,
        env: gym.Env,
        filename: str | os.PathLike | None = None,
        allow_early_resets: bool = True,
        reset_keywords: tuple[str, ...] = (),
        info_keywords: tuple[str, ...] = (),
        override_existing: bool = True,
    ) -> None:
        super().__init__(require_gymnasium(env))
        self.allow_early_resets = allow_early_resets
        self.reset_keywords = reset_keywords
        self.info_keywords = info_keywords
        self.t_start = time.time()
        self.needs_reset = True
        self.total_steps = 0
        self.rewards: list[float] = []
        self.episode_returns: list[float] = []
        self.episode_lengths: list[int] = []
        self.episode_times: list[float] = []
        self.current_reset_info: dict[str, Any] = {}
        self.results_writer: ResultsWriter | None = None
        if filename is not None:
            header = {"t_start": self.t_start, "env_id": str(getattr(self.env.spec, "id", None))}
            columns = (*reset_keywords, *info_keywords)
            self.results_writer = ResultsWriter(filename, header, columns, override_existing)

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:
        if not (self.needs_reset or self.allow_early_resets):
            raise RuntimeError("Tried to reset an environment before done, and Monitor has allow_early_resets=False.")
        for key in self.reset_keywords:
            if kwargs.get(key) is None:
                raise ValueError(f"Expected you to pass keyword argument {key} into reset: it is in reset_keywords.")
            self.current_reset_info[key] = kwargs[key]
        result = checked_reset(self.env, kwargs)
        self.rewards, self.needs_reset = [], False
        return result

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        if self.needs_reset:
            raise RuntimeError("Tried to step environment that needs reset: call reset() first.")
        result = self.env.step(action)
        try:
            observation, reward, terminated, truncated, info = result
        except (ValueError, TypeError):
            raise bad_step(self.env, result) from None
        self.rewards.append(float(reward))
        self.total_steps += 1
        if terminated or truncated:
            # In a new dict: an environment that reuses its own would report this episode on every later step.
            return observation, reward, terminated, truncated, {**info, "episode": self._end_episode(info)}
        return result

    def _end_episode(self, info: dict[str, Any]) -> dict[str, Any]:
        self.needs_reset = True
        total, length, elapsed = sum(self.rewards), len(self.rewards), time.time() - self.t_start
        self.episode_returns.append(total)
        self.episode_lengths.append(length)
        self.episode_times.append(elapsed)
        record = episode_record(total, length, elapsed, info, self.info_keywords) | self.current_reset_info
        if self.results_writer is not None:
            self.results_writer.write_row(record)
        return record

    def close(self) -> None:
        if self.results_writer is not None:
            self.results_writer.close()
        super().close()

    def get_total_steps(self) -> int:
        """The steps taken over all episodes."""
        return self.total_steps

    def get_episode_rewards(self) -> list[float]:
        """The return of each finished episode."""
        return self.episode_returns

    def get_episode_lengths(self) -> list[int]:
        """The length of each finished episode."""
        return self.episode_lengths

    def get_episode_times(self) -> list[float]:
        """When each episode finished, in seconds since this wrapper was made."""
        return self.episode_times
