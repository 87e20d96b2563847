"""Several seeds as one number or one curve, with an interval."""

import math
import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import NormalDist
from typing import Any, NamedTuple

import numpy as np

from canter.experiment.errors import RunError, shown, suggestion
from canter.log.reading import has_logs, read_rows, series_in

STATISTICS, INTERVALS = ("mean", "iqm"), ("t", "bootstrap")
RETURN_KEYS = ("rollout/ep_rew_mean", "test/returns_stat/mean")
"""Where a model logs its return, and where a trainer does."""
_RESAMPLES = 5000
_MOST_POINTS = 500
_UNEVEN = 0.05
"""The share of the longest run that may be left off without a word: logs seldom end on the same step."""


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


class Band(NamedTuple):
    """`value`, `low` and `high` are `[step]`, and `curves` is `[run, step]`."""

    steps: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    curves: np.ndarray

    @property
    def runs(self) -> int:
        return len(self.curves)


def estimate(
    scores: Iterable[float], statistic: str = "mean", interval: str = "t", confidence: float = 0.95, seed: int = 0
) -> Estimate:
    """The centre of one score from each run, and an interval for it. One run has NaN for its ends.

    :param statistic: "mean", or "iqm", the mean of what is left without the lowest and the highest quarter.
    :param interval: "t", or "bootstrap", which is too narrow with fewer than about ten runs.
    :param seed: for the bootstrap.
    """
    column = np.array(list(scores), float)
    if column.ndim != 1 or not column.size:
        raise RunError("Expected one score from each run, and at least one run.")
    return Estimate(*(float(each[0]) for each in _summary(column[:, None], statistic, interval, confidence, seed)))


def aggregate_curves(
    curves: Iterable[tuple[Any, Any]],
    statistic: str = "mean",
    interval: str = "t",
    confidence: float = 0.95,
    seed: int = 0,
    *,
    names: Sequence[str] | None = None,
) -> Band:
    """`estimate` at each of up to 500 steps, from each run's `(steps, values)`, interpolated in straight lines.

    The band covers only the steps that every run does, and a warning says so if that leaves much off. Its interval
    holds at each step, and not for the curve as a whole. `names` are the runs', for messages.
    """
    curves = list(curves)
    if not curves:
        raise RunError("There are no runs to aggregate.")
    names = names or [f"run {number}" for number in range(len(curves))]
    tidy = [tidy_curve(name, *curve) for name, curve in zip(names, curves)]
    grid = _common_steps([steps for steps, _ in tidy], names)
    table = np.array([np.interp(grid, steps, values) for steps, values in tidy])
    return Band(grid, *_summary(table, statistic, interval, confidence, seed), table)


def aggregate_logs(
    folders: Iterable[str | os.PathLike[str]] | str | os.PathLike[str], key: str | None = None, **options: Any
) -> Band:
    """`aggregate_curves` of what several runs logged under `key`, by default their return.

    :param folders: run folders or logs, or one folder that has them in it.
    """
    if isinstance(folders, str | os.PathLike):
        parent = Path(folders).expanduser()
        inside = sorted(filter(has_logs, parent.iterdir())) if parent.is_dir() else []
        folders = inside if len(inside) > 1 or (inside and not has_logs(parent)) else [parent]
    paths, keys, curves = list(map(Path, folders)), RETURN_KEYS if key is None else (key,), []
    for path in paths:
        found, series = series_in(read_rows(path, episodes=keys[0].startswith("monitor/")), keys, path)
        keys = (found,)
        curves.append(series)
    return aggregate_curves(curves, names=list(map(str, paths)), **options)


def tidy_curve(name: str, steps: Any, values: Any) -> tuple[np.ndarray, np.ndarray]:
    """Of several values at one step, the last counts."""
    steps, values = np.asarray(steps, float), np.asarray(values, float)
    if steps.ndim != 1 or steps.shape != values.shape or not steps.size or not np.isfinite(steps).all():
        raise RunError(f"{name} needs a step for each value, and at least one, not {steps.shape} and {values.shape}.")
    if (back := np.flatnonzero(np.diff(steps) < 0)).size:
        before, after = steps[back[0] : back[0] + 2]
        raise RunError(f"The steps of {name} go back from {before:,.0f} to {after:,.0f}, so it is more than one run.")
    is_last = np.append(np.diff(steps) > 0, True)
    return steps[is_last], values[is_last]


def _common_steps(runs: list[np.ndarray], names: Sequence[str]) -> np.ndarray:
    starts, ends = np.array([[steps[0], steps[-1]] for steps in runs]).T
    first, last = starts.max(), ends.min()
    latest, shortest = names[starts.argmax()], names[ends.argmin()]
    if first > last:
        raise RunError(f"{shortest} ends at step {last:,.0f}, before {latest} begins at {first:,.0f}.")
    if ends.max() - last > _UNEVEN * ends.max():
        message = f"The curve ends at step {last:,.0f}, as {shortest} does. Other runs go on to {ends.max():,.0f}."
        warnings.warn(message, stacklevel=3)
    logged = np.unique(np.concatenate(runs))
    grid = logged[(first <= logged) & (logged <= last)]
    return grid[np.linspace(0, len(grid) - 1, min(len(grid), _MOST_POINTS)).round().astype(int)]


def check_method(statistic: str, interval: str) -> None:
    for what, name, names in (("statistic", statistic, STATISTICS), ("interval", interval, INTERVALS)):
        if name not in names:
            raise RunError(f"There is no {what} {shown(name)}. {suggestion(str(name), names)}")


def _summary(
    table: np.ndarray, statistic: str, interval: str, confidence: float, seed: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The centre and the ends of the interval for each column of `[run, column]`. NaN in a column spreads to them."""
    check_method(statistic, interval)
    if not 0 < confidence < 1:
        raise RunError(f"confidence must be between 0 and 1, such as 0.95, not {shown(confidence)}.")
    count = len(table)
    cut = iqm_cut(count) if statistic == "iqm" else 0
    ordered = np.where(np.isnan(table).any(0), math.nan, np.sort(table, 0))
    centre = trimmed_mean(ordered, np.ones((count, 1)), cut)[0]
    if count == 1:
        return centre, np.full_like(centre, math.nan), np.full_like(centre, math.nan)
    if interval == "t":
        half = _t_half_width(ordered, cut, confidence)
        return centre, centre - half, centre + half
    # Percentiles, moved outwards as far as a t interval is wider than a normal one (Hesterberg 2015).
    tail = NormalDist().cdf(-t_quantile(confidence, count - 1) * math.sqrt(count / (count - 1)))
    resampled = trimmed_mean(ordered, resample(np.random.default_rng(seed), count, _RESAMPLES), cut)
    low, high = np.quantile(resampled, [tail, 1 - tail], axis=0)
    return centre, low, high


def iqm_cut(count: int) -> int:
    """How many of that many runs the IQM leaves off each end."""
    return count // 4


def trimmed_mean(ordered: np.ndarray, weights: np.ndarray, cut: int) -> np.ndarray:
    """The mean of `ordered`, which is `[run, ...]` and rising, without `cut` runs' weight at each end.

    Each column of `weights`, `[run, resample]`, sums to the number of runs. The result is `[resample, ...]`.
    """
    count = len(ordered)
    kept = np.diff(weights.cumsum(0).clip(cut, count - cut), axis=0, prepend=cut)
    counts = kept.any(1)  # an infinite score that is cut off must not count as NaN
    return kept[counts].T @ ordered[counts] / (count - 2 * cut)


def resample(generator: np.random.Generator, runs: int, resamples: int) -> np.ndarray:
    """The bootstrap: how often each run comes up when `runs` are drawn with replacement, as `[run, resample]`."""
    places = generator.integers(runs, size=(resamples, runs)) * resamples + np.arange(resamples)[:, None]
    return np.bincount(places.ravel(), minlength=runs * resamples).reshape(runs, resamples).astype(float)


def _t_half_width(ordered: np.ndarray, cut: int, confidence: float) -> np.ndarray:
    """Student's or, for a trimmed mean, Tukey and McLaughlin's (1963) from the winsorised variance."""
    count, kept = len(ordered), len(ordered) - 2 * cut
    winsorised = ordered.clip(ordered[cut], ordered[count - cut - 1])
    return t_quantile(confidence, kept - 1) * np.sqrt(winsorised.var(0) * count / (kept * (kept - 1)))


def t_quantile(confidence: float, freedom: float) -> float:
    """The `t` that Student's distribution stays within, on both sides, with probability `confidence`."""
    from scipy.special import stdtrit  # which `canter --help` should not wait for

    return -float(stdtrit(freedom, (1 - confidence) / 2))
