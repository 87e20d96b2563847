"""One run's score, which is what every kind of input is read into."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from canter.experiment.aggregate import tidy_curve
from canter.log.reading import Series

EPISODES = 100
"""A run's score is by default the mean of that many episodes, as `rollout/ep_rew_mean` is."""
COLUMNS = ("runs", "tasks", "methods")
SHORT = 0.9
"""A run that has less than this share of some number of steps has not had them. Logs end a little before their runs."""
_CURVE_POINTS = 200


class Reading(NamedTuple):
    """The options of `compare` that say how to read its inputs."""

    key: str | None = None
    episodes: int | None = None
    steps: int | None = None
    columns: str | None = None


class Score(NamedTuple):
    method: str
    """Empty unless the input itself names it, and so is `task`."""
    task: str
    run: str | None
    """What tells it from the other runs of its method and task, if anything does."""
    value: float
    place: str
    """For messages."""
    curve: Series | None = None
    quantity: str = ""
    """What was measured, in words, where that is known."""
    settings: Mapping[str, Any] | None = None


def note(message: str) -> None:
    """`compare` gathers these for its result."""
    warnings.warn(message, stacklevel=2)


def listed(names: Iterable[str], most: int = 6) -> str:
    names = list(names)
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def final_score(series: Series, window: int, steps: int | None, place: str) -> tuple[float, Series] | None:
    """The mean of the last `window` values up to step `steps`, and that mean through the run. None if there is none."""
    if len(series.steps):
        tidy_curve(place, *series)  # which refuses steps that go back
    count = len(series.steps) if steps is None else int(np.searchsorted(series.steps, steps, "right"))
    if not count:
        note(f"{place} is left out: it has logged no score{'' if steps is None else f' by step {steps:,}'}.")
        return None
    if steps is not None and series.steps[-1] < SHORT * steps:
        note(f"{place} is left out: it ends at step {series.steps[-1]:,.0f}, short of {steps:,}.")
        return None
    ends = np.linspace(1, count, min(count, _CURVE_POINTS)).round().astype(int)
    with np.errstate(invalid="ignore"):
        means = np.array([series.values[max(end - window, 0) : end].mean() for end in ends])
    return float(means[-1]), Series(series.steps[ends - 1][np.isfinite(means)], means[np.isfinite(means)])
