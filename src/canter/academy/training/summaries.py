"""One brain's log: what is gathered between two summaries, and the files that it is written to."""

import importlib.util
from collections import deque
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from canter.academy.self_play.league import ELO
from canter.academy.training.experience import Episode
from canter.academy.world import Stat
from canter.experiment.aggregate import RETURN_KEYS
from canter.log.logger import Logger, make_output_format
from canter.log.reading.rows import MODEL_STEP
from canter.store.archive import load_archive, save_archive
from canter.store.state import capture, restore

REWARD = "Environment/Cumulative Reward"
_LONGEST_HISTOGRAM = 100_000
_ARCHIVE = "brain log"


def has_tensorboard() -> bool:
    return importlib.util.find_spec("tensorboard") is not None


class Tally:
    """The numbers since the last summary, by tag."""

    def __init__(self) -> None:
        self._means: dict[str, list[float]] = {}
        self._values: dict[str, float] = {}
        self._histograms: dict[str, deque[float]] = {}
        self._returns: list[float] = []

    def report(self, tag: str, value: float) -> None:
        if (entry := self._means.get(tag)) is None:
            self._means[tag] = [float(value), 1]
        else:
            entry[0] += float(value)
            entry[1] += 1

    def add_stat(self, stat: Stat) -> None:
        key, value = stat.key, float(stat.value)
        if stat.aggregation in ("latest", "sum"):
            self._values[key] = value + (self._values.get(key, 0.0) if stat.aggregation == "sum" else 0.0)
            return
        self.report(key, value)
        if stat.aggregation == "histogram" and np.isfinite(value):
            self._histograms.setdefault(key, deque(maxlen=_LONGEST_HISTOGRAM)).append(value)

    def add_episodes(self, episodes: list[Episode], strength: float | None, has_group: bool) -> None:
        """:param strength: that of the extrinsic reward, if the brain learns from it."""
        for episode in episodes:
            self._returns.append(episode.reward)
            self.report("Environment/Episode Length", episode.length)
            if has_group and not episode.is_outlived:
                self.report("Environment/Group Cumulative Reward", episode.group_reward)
            if strength is not None:
                self.report("Policy/Extrinsic Reward", strength * episode.earned)

    def take(self) -> dict[str, Any]:
        """Floats, and an array for each histogram."""
        values: dict[str, Any] = {tag: total / count for tag, (total, count) in self._means.items()} | self._values
        values |= {f"{tag}_hist": np.array(seen) for tag, seen in self._histograms.items()}
        if self._returns:
            values |= {REWARD: float(np.mean(self._returns)), f"{REWARD}_hist": np.array(self._returns)}
        for gathered in (self._means, self._values, self._histograms, self._returns):
            gathered.clear()
        return values


def summary_line(brain: str, step: int, seconds: float, values: Mapping[str, Any], state: str) -> str:
    """In the form that scripts written for `mlagents-learn` look for."""
    parts = [brain, f"Step: {step}", f"Time Elapsed: {seconds:.3f} s"]
    if (returns := values.get(f"{REWARD}_hist")) is None:
        parts.append("No episode has ended since the last summary")
    else:
        parts.append(f"Mean Reward: {returns.mean():.3f}")
        if (shared := values.get("Environment/Group Cumulative Reward")) is not None:
            parts.append(f"Mean Group Reward: {shared:.3f}")
        parts.append(f"Std of Reward: {returns.std():.3f}")
    rating = [f"ELO: {values[ELO]:.3f}"] if ELO in values else []
    return ". ".join([*parts, state, *rating]) + "."


class BrainLog:
    """`progress.csv` and, where TensorBoard is installed, its events.

    :param parts: the folder for the copies by which the files are put back as they were at a save.
    """

    def __init__(self, folder: Path, parts: Path) -> None:
        formats = ["csv", "tensorboard"] if has_tensorboard() else ["csv"]
        self._logger = Logger(str(folder), [make_output_format(name, folder) for name in formats])
        self._parts = parts

    def write_settings(self, text: str, step: int) -> None:
        indented = "".join(f"    {line}\n" for line in text.splitlines())  # which Markdown shows as it is
        self._logger.record("Hyperparameters", indented, exclude="csv")
        self._logger.dump(step)

    def write(self, values: Mapping[str, Any], step: int, seconds: float, recent_mean: float | None) -> None:
        """The table also gets the columns by which canter's other commands read a model's log."""
        record = self._logger.record
        for key, value in ((MODEL_STEP, step), ("time/time_elapsed", round(seconds, 3)), (RETURN_KEYS[0], recent_mean)):
            if value is not None:
                record(key, value, exclude="tensorboard")
        for tag, value in values.items():
            if tag not in self._logger.name_to_value:
                record(tag, value, exclude="csv" if isinstance(value, np.ndarray) else None)
        self._logger.dump(step)

    def save(self, path: Path) -> None:
        save_archive(path, _ARCHIVE, {"logger": capture(self._logger, self._parts)})

    def restore(self, path: Path) -> None:
        restore(self._logger, load_archive(path, _ARCHIVE)["logger"], self._parts)

    def close(self) -> None:
        self._logger.close()
