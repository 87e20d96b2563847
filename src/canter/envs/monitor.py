"""Recording the return, length and time of each episode of one environment."""

import contextlib
import contextvars
import csv
import json
import os
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any, SupportsFloat

import gymnasium as gym

from canter.distributed.launch import own_file_name
from canter.envs.contract import bad_step, checked_reset, require_gymnasium
from canter.envs.faults import as_reward
from canter.log.journal import ListCopy
from canter.log.kept import KeptFile, keep_open_file
from canter.log.monitor_files import MONITOR_SUFFIX, start_time_in
from canter.store.state import ResumeWarning, capture_attributes, restore_attributes

_HISTORIES = {"episode_returns": "<f8", "episode_lengths": "<i8", "episode_times": "<f8"}
_LONGEST_LINE = 1 << 16
_is_continuing = contextvars.ContextVar("is_continuing", default=False)


@contextlib.contextmanager
def continuing_files() -> Iterator[None]:
    """Monitors that are made meanwhile take over from dead ones: they add to their files, and keep their clocks."""
    token = _is_continuing.set(True)
    try:
        yield
    finally:
        _is_continuing.reset(token)


class ResultsWriter:
    """Writes a monitor file: a `#` line of JSON, then CSV with the columns r, l, t and `extra_keys`.

    :param filename: a file, which gains the suffix `.monitor.csv` if it lacks it, or an existing folder.
    :param header: what goes in the first line.
    :param override_existing: start the file again; otherwise rows are added to it. One that a checkpointed run keeps
        is started again only at the first row, since `learn` may be about to go on with it.
    """

    _not_state = ("file_handler", "logger", "_path", "_header", "_old_heading", "_earlier_start")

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
        self._path, self._header = Path(own_file_name(name)).absolute(), "#" + json.dumps(header or {}) + "\n"
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._kept = KeptFile(self._path)
        self.file_handler = self._path.open("a", newline="", encoding="utf-8")
        self.logger = csv.DictWriter(self.file_handler, ["r", "l", "t", *extra_keys])
        self._old_heading: bytes | None = None
        """The first line of a file that is yet to be started again."""
        self._earlier_start: float | None = None
        if _is_continuing.get():
            self._take_over()
        elif override_existing and self._kept.mark.was_set and self._heading():
            self._old_heading = self._heading()
        elif not self._kept.mark.is_foreign:
            self._begin(override_existing)

    def write_row(self, epinfo: dict[str, Any]) -> None:
        """Add an episode, visible to readers at once."""
        self._get_ready()
        self.logger.writerow(epinfo)
        self.file_handler.flush()

    def close(self) -> None:
        """Close the file."""
        self._kept.mark.release()
        self.file_handler.close()

    def _heading(self) -> bytes:
        with self._path.open("rb") as file:
            return file.readline(_LONGEST_LINE)

    def _begin(self, is_anew: bool) -> None:
        size = os.fstat(self.file_handler.fileno()).st_size
        if is_anew and size:
            self.file_handler.truncate(0)
        if is_anew or not size:
            self.file_handler.write(self._header)
            self.logger.writeheader()
            self.file_handler.flush()

    def _get_ready(self) -> None:
        self._kept.mark.check_free()
        if self._old_heading is not None:
            self._begin(self._heading() == self._old_heading)  # unless a monitor that shares the file has done so
            self._old_heading = None

    def _take_over(self) -> None:
        self._kept.mark.is_foreign = False  # the dead one's siblings may share the file
        with self._path.open("r+b") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_LINE, 0))
            if not (tail := file.read()).endswith(b"\n"):
                file.truncate(start + tail.rfind(b"\n") + 1)
        self._begin(is_anew=start == 0 and tail.count(b"\n") < 2)
        self._earlier_start = start_time_in(self._heading().decode(errors="replace"))

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        if not self.file_handler.closed:
            self._get_ready()
        return capture_attributes(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        self._old_heading = None
        restore_attributes(self, state, folder)


def capture_monitor(monitor: Any, folder: Path) -> dict[str, Any]:
    """The state of a `Monitor` or a `VecMonitor`, Stable-Baselines3's too, without that of what it wraps."""
    histories = {
        name: copy.capture(vars(monitor)[name], folder) for name, copy in _ready_for_checkpoints(monitor).items()
    }
    skipped = ("env", "venv", "t_start", "_history_copies", "_cached_spec", "class_attributes", *histories)
    if vars(monitor).get("results_writer") is None:
        skipped += ("results_writer",)
    return {
        "seconds": time.time() - monitor.t_start,
        "histories": histories,
        "attributes": capture_attributes(monitor, folder, skip=skipped, apart=_inner_parts(monitor)),
    }


def restore_monitor(monitor: Any, state: dict[str, Any], folder: Path) -> None:
    """Its clock goes on from where it stood: the time for which no process ran does not count."""
    copies = _ready_for_checkpoints(monitor)
    restore_attributes(monitor, state["attributes"], folder, apart=_inner_parts(monitor))
    monitor.t_start = time.time() - state["seconds"]
    if lost := [n for n in copies if not copies[n].restore(vars(monitor)[n], state["histories"][n], folder)]:
        warnings.warn(
            f"A monitor's {', '.join(lost)} lack the earlier episodes: their copy in {folder} is missing or damaged.",
            ResumeWarning,
            stacklevel=2,
        )


def _ready_for_checkpoints(monitor: Any) -> dict[str, ListCopy]:
    attributes = vars(monitor)
    keep_open_file(attributes.get("results_writer"), "file_handler")
    copies = {name: ListCopy(dtype) for name, dtype in _HISTORIES.items() if type(attributes.get(name)) is list}
    return attributes.setdefault("_history_copies", copies)


def _inner_parts(monitor: Any) -> list[Any]:
    inner = vars(monitor).get("env", vars(monitor).get("venv"))
    return [inner, inner.observation_space, inner.action_space]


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
    _not_state = ("_history_copies",)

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
            self.t_start = self.results_writer._earlier_start or self.t_start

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
        try:
            self.rewards.append(float(reward))
        except (TypeError, ValueError, OverflowError):
            self.rewards.append(as_reward(reward))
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

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        return capture_monitor(self, folder)

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        restore_monitor(self, state, folder)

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
