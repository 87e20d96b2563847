"""Statistics over tasks, with stratified bootstrap intervals (Agarwal et al. 2021, arXiv:2108.13264).

A resample is held as the number of times that each run was drawn, so every statistic is a weighted sum, and the point
estimate is that of the resample which has each run once. Every task has the same weight, however many runs it has.
"""

import itertools
import math
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from canter.experiment.aggregate import Estimate, iqm_cut, resample, trimmed_mean

AGGREGATES = ("iqm", "median", "mean", "optimality_gap")
UNKNOWN = Estimate(math.nan, math.nan, math.nan)
FEW_RUNS = 5
"""With fewer of a task, the intervals are much too narrow."""
_AT_ONCE = 1 << 17
"""Counts in one piece of the bootstrap, which then stays in the processor's cache."""
_THRESHOLDS = 120

Scores = Sequence[np.ndarray]
"""One method's: an array of runs for each task."""


class Profile(NamedTuple):
    """The share of runs above each threshold, with a band that holds at each one alone."""

    thresholds: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray


class Aggregates(NamedTuple):
    estimates: dict[str, dict[str, Estimate]]
    """By method, and by the names in `AGGREGATES`."""
    profiles: dict[str, Profile]
    differences: dict[tuple[str, str], dict[str, Estimate]]
    """The first method's less the second's, and the first's `probability_of_improvement` on the second."""


class _Sample:
    """One method's runs in one array, task after task, and rising within each."""

    def __init__(self, tasks: Scores, thresholds: np.ndarray) -> None:
        self.tasks = [np.sort(scores) for scores in tasks]
        self.scores = np.concatenate(self.tasks)
        self.sizes = np.array([len(scores) for scores in tasks])
        self.starts = self.sizes.cumsum() - self.sizes
        self.weights = np.repeat(len(self.scores) / (len(tasks) * self.sizes), self.sizes)
        self.order = self.scores.argsort(kind="stable")
        self.not_above = self.scores[self.order].searchsorted(thresholds, "right")

    def statistics(self, counts: np.ndarray) -> np.ndarray:
        """From `[run, resample]` to `[statistic, resample]`: the aggregates, and then the profile."""
        total, ordered = len(self.scores), self.scores[self.order]
        weights = (counts * self.weights[:, None])[self.order]
        means = np.array(
            [scores @ counts[at : at + len(scores)] / len(scores) for at, scores in zip(self.starts, self.tasks)]
        )
        iqm, gap = trimmed_mean(ordered, weights, iqm_cut(total)), (1 - ordered).clip(0) @ weights / total
        above = _running_total(weights[::-1])[total - self.not_above] / total
        return np.vstack([iqm, np.median(means, axis=0), means.mean(0), gap, above])


class _Contest:
    """The chance that a run of `first` scores more than one of `second` on the same task, a tie counting half."""

    def __init__(self, first: _Sample, second: _Sample) -> None:
        places = list(zip(first.tasks, second.tasks, second.starts))
        self._below = np.concatenate([start + theirs.searchsorted(ours, "left") for ours, theirs, start in places])
        self._not_above = np.concatenate([start + theirs.searchsorted(ours, "right") for ours, theirs, start in places])
        self._earlier = np.repeat(second.starts, first.sizes)[:, None]
        self._weights = np.repeat(1 / (first.sizes * second.sizes * len(first.sizes)), first.sizes)

    def chance(self, counts: np.ndarray, running_total: np.ndarray) -> np.ndarray:
        """From the first's counts, and the running total of the second's."""
        beaten = (running_total[self._below] + running_total[self._not_above]) / 2 - self._earlier
        return self._weights @ (beaten * counts)


def _running_total(counts: np.ndarray) -> np.ndarray:
    """Row `n` is the sum of the first `n` rows."""
    totals = np.zeros((len(counts) + 1, counts.shape[1]))
    counts.cumsum(0, out=totals[1:])
    return totals


def thresholds_for(scores: np.ndarray, is_normalised: bool) -> np.ndarray:
    """Round numbers over the scores' range, less a long tail: a few games with huge scores would squeeze the rest."""
    low, inner_low, inner_high, high = np.quantile(scores, [0, 0.25, 0.75, 1])
    reach = 2 * (inner_high - inner_low) or math.inf
    low, high = max(low, inner_low - reach), min(high, inner_high + reach)
    if not is_normalised:
        return round_numbers(low, high, _THRESHOLDS)
    return np.union1d(round_numbers(min(low, 0.0), max(high, 1.0), _THRESHOLDS), [0.25, 0.5, 0.75, 1.0])


def round_numbers(low: float, high: float, most: int) -> np.ndarray:
    """Multiples of 1, 2 or 5 times a power of ten, from `low` or below to `high` or above, in about `most` steps."""
    span = max(high - low, 1e-9 * max(abs(low), abs(high))) if high > low else abs(high) or 1.0
    exponent = math.floor(math.log10(span / most))
    factor = next(factor for factor in (1, 2, 5, 10) if factor * 10.0**exponent * most >= span * (1 - 1e-9))
    step = factor * 10.0**exponent
    first, last = math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9)
    multiples = range(first - (first == last), last + 1 + (first == last))
    return np.array([float(f"{multiple * factor}e{exponent}") for multiple in multiples])


def _generators(samples: Mapping[str, _Sample], seed: int) -> dict[str, list[np.random.Generator]]:
    """A task's draws follow from its scores, so that no name, order or further method moves an interval."""
    seen: Counter[int] = Counter()

    def generator(scores: np.ndarray) -> np.random.Generator:
        mark = zlib.crc32((scores + 0.0).astype("<f8").tobytes())
        seen[mark] += 1  # equal scores must still be drawn independently
        return np.random.default_rng([seed, mark, seen[mark]])

    return {name: list(map(generator, sample.tasks)) for name, sample in samples.items()}


def _draws(samples: Mapping[str, _Sample], resamples: int, seed: int) -> Iterator[dict[str, np.ndarray]]:
    """Each method's counts, in pieces. The first piece is the runs as they are."""
    yield {name: np.ones((len(sample.scores), 1)) for name, sample in samples.items()}
    generators = _generators(samples, seed)
    size = max(256, _AT_ONCE // max(len(sample.scores) for sample in samples.values()))
    for done in range(0, resamples, size):
        count = min(size, resamples - done)
        yield {
            name: np.vstack([resample(*task, count) for task in zip(generators[name], sample.sizes)])
            for name, sample in samples.items()
        }


def aggregate(
    methods: Mapping[str, Scores],
    thresholds: Sequence[float] | np.ndarray = (),
    confidence: float = 0.95,
    resamples: int = 50_000,
    seed: int = 0,
) -> Aggregates:
    """All methods have the same tasks, in one order. One that has a single run of some task gets no intervals."""
    levels = np.asarray(thresholds, float)
    samples = {name: _Sample(tasks, levels) for name, tasks in methods.items()}
    contests = {(a, b): _Contest(samples[a], samples[b]) for a, b in itertools.combinations(samples, 2)}
    has_intervals = {name: sample.sizes.min() > 1 for name, sample in samples.items()}
    pieces: dict[str, list[np.ndarray]] = {name: [] for name in samples}
    chances: dict[tuple[str, str], list[np.ndarray]] = {pair: [] for pair in contests}
    for counts in _draws(samples, resamples if any(has_intervals.values()) else 0, seed):
        totals = {name: _running_total(counts[name]) for name in list(samples)[1:]}
        for name, sample in samples.items():
            pieces[name].append(sample.statistics(counts[name]))
        for (a, b), contest in contests.items():
            chances[a, b].append(contest.chance(counts[a], totals[b]))

    def summed_up(table: np.ndarray, *names: str) -> np.ndarray:
        """From `[statistic, resample]` to `[statistic, 3]`."""
        ends = np.full((2, len(table)), math.nan)
        if all(map(has_intervals.get, names)):
            ends = np.quantile(table[:, 1:], [(1 - confidence) / 2, (1 + confidence) / 2], axis=1)
        return np.column_stack([table[:, 0], *ends])

    result, tables = Aggregates({}, {}, {}), {}
    for name in samples:
        table = np.hstack(pieces.pop(name))
        rows, tables[name] = summed_up(table, name), table[: len(AGGREGATES)].copy()
        result.estimates[name] = {key: Estimate(*row) for key, row in zip(AGGREGATES, rows.tolist())}
        result.profiles[name] = Profile(levels, *rows[len(AGGREGATES) :].T)
    for a, b in contests:
        rows = summed_up(np.vstack([tables[a] - tables[b], np.concatenate(chances[a, b])]), a, b)
        keys = (*AGGREGATES, "probability_of_improvement")
        result.differences[a, b] = {key: Estimate(*row) for key, row in zip(keys, rows.tolist())}
    return result
