"""Tests of differences between groups of runs, and how many runs a difference takes. A group has one score a run."""

import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special, stats

from canter.experiment.aggregate import Estimate, t_quantile

POWER = 0.8
MOST_SEEDS = 1_000_000
"""Past this, no number of seeds is given."""
_PERMUTATIONS = 20_000
_LARGEST_NONCENTRALITY = 1e9
"""SciPy's series counts its terms in 32 bits."""

Group = Iterable[float]


class Anova(NamedTuple):
    """`f` and its degrees of freedom are NaN where `p` does not come from them."""

    f: float
    df_between: float
    df_within: float
    p: float
    basis: str = "F"
    """Or "constant" (all scores are one value), "limit" (one group's are) or "permutation" (several groups' are)."""


class _Moments(NamedTuple):
    scores: tuple[float, ...]
    n: int
    mean: float
    variance: float


def _moments(group: Group) -> _Moments:
    scores = tuple(sorted(map(float, group)))
    if len(scores) < 2 or not all(map(math.isfinite, scores)):
        raise ValueError(f"A test needs at least two runs in each group, all with finite scores, and got {scores}.")
    mean = scores[0] if scores[0] == scores[-1] else math.fsum(scores) / len(scores)
    return _Moments(scores, len(scores), mean, math.fsum((score - mean) ** 2 for score in scores) / (len(scores) - 1))


def _groups(groups: Iterable[Group]) -> list[_Moments]:
    found = sorted(map(_moments, groups))
    if len(found) < 2:
        raise ValueError("A test needs at least two groups.")
    return found


def holm(p_values: Sequence[float]) -> list[float]:
    """Holm's (1979) adjusted values, in the order given."""
    adjusted, largest = [1.0] * len(p_values), 0.0
    for rank, at in enumerate(sorted(range(len(p_values)), key=p_values.__getitem__)):
        largest = max(largest, (len(p_values) - rank) * p_values[at])
        adjusted[at] = min(1.0, largest)
    return adjusted


def one_way_anova(groups: Iterable[Group]) -> Anova:
    """Fisher's test, which takes the groups to have one variance."""
    found = _groups(groups)
    between, within = _sums_of_squares(found)
    if not within:
        return _without_variance(found)
    freedom = len(found) - 1, sum(group.n for group in found) - len(found)
    return _f_test((between / freedom[0]) / (within / freedom[1]), *freedom)


def eta_squared(groups: Iterable[Group]) -> float:
    """The share of the scores' variance that lies between the groups."""
    between, within = _sums_of_squares(_groups(groups))
    return between / (between + within) if between else 0.0


def welch_anova(groups: Iterable[Group]) -> Anova:
    """Welch's (1951) test, which lets variances differ. For two groups it is his two-sided t test."""
    found = _groups(groups)
    k, constant = len(found), [group for group in found if not group.variance]
    if len(constant) > 1:
        return _without_variance(found)
    weighted = [(group.n / group.variance, group) for group in found if group.variance]
    # A constant group has infinite weight: it is the centre, and leaves the others no share of the total.
    total = math.inf if constant else sum(weight for weight, _ in weighted)
    centre = constant[0].mean if constant else sum(weight / total * group.mean for weight, group in weighted)
    spread = sum((1 - weight / total) ** 2 / (group.n - 1) for weight, group in weighted)
    between = sum(weight * (group.mean - centre) ** 2 for weight, group in weighted) / (k - 1)
    f = between / (1 + 2 * (k - 2) * spread / (k**2 - 1))
    return _f_test(f, k - 1, (k**2 - 1) / (3 * spread), "limit" if constant else "F")


def _f_test(f: float, df_between: float, df_within: float, basis: str = "F") -> Anova:
    return Anova(f, df_between, df_within, float(special.fdtrc(df_between, df_within, f)), basis)


def _sums_of_squares(groups: list[_Moments]) -> tuple[float, float]:
    """Between and within. Means are measured from the first, so that equal ones leave no rounding error."""
    offsets = [(group.n, group.mean - groups[0].mean) for group in groups]
    centre = sum(n * offset for n, offset in offsets) / sum(n for n, _ in offsets)
    between = sum(n * (offset - centre) ** 2 for n, offset in offsets)
    return between, sum((group.n - 1) * group.variance for group in groups)


def _without_variance(groups: list[_Moments]) -> Anova:
    if not any(_sums_of_squares(groups)):
        return Anova(math.nan, math.nan, math.nan, 1.0, "constant")
    return Anova(math.nan, math.nan, math.nan, _permuted(tuple(group.scores for group in groups)), "permutation")


@functools.lru_cache(256)
def _permuted(groups: tuple[tuple[float, ...], ...]) -> float:
    """Exact where the runs can be dealt out in few enough ways."""

    def between(*dealt: np.ndarray, axis: int) -> np.ndarray:
        return np.sum([group.sum(axis) ** 2 / group.shape[axis] for group in dealt], axis=0)

    centre = np.concatenate(groups).mean()
    options = {"n_resamples": _PERMUTATIONS, "batch": 2000, "alternative": "greater", "vectorized": True}
    centred = [np.array(group) - centre for group in groups]
    return float(stats.permutation_test(centred, between, rng=np.random.default_rng(0), **options).pvalue)


def _difference(first: Group, second: Group) -> tuple[float, float, float]:
    """Of the means, with its standard error and Satterthwaite's degrees of freedom."""
    a, b = _moments(first), _moments(second)
    variance = a.variance / a.n + b.variance / b.n
    share = a.variance / a.n / variance if variance else 0.5
    return a.mean - b.mean, math.sqrt(variance), 1 / (share**2 / (a.n - 1) + (1 - share) ** 2 / (b.n - 1))


def welch_interval(first: Group, second: Group, confidence: float = 0.95) -> Estimate:
    """The mean of `first` less that of `second`."""
    difference, error, freedom = _difference(first, second)
    half = t_quantile(confidence, freedom) * error
    return Estimate(difference, difference - half, difference + half)


def tost(first: Group, second: Group, margin: float) -> float:
    """The p of the claim that the means are within `margin` of each other: the larger of two one-sided Welch tests'."""
    difference, error, freedom = _difference(first, second)
    if not error:
        return float(abs(difference) >= margin)
    return float(special.stdtr(freedom, (abs(difference) - margin) / error))


def pooled_deviation(first: Group, second: Group) -> float:
    """The unit of an effect: the root of the mean of the two variances."""
    return math.sqrt((_moments(first).variance + _moments(second).variance) / 2)


def power(effect: float, runs: int, alpha: float = 0.05, *, other_runs: int | None = None) -> float:
    """The chance that a two-sided t test finds a true difference of `effect` standard deviations."""
    other = runs if other_runs is None else other_runs
    noncentrality, freedom = (
        min(effect * effect * runs * other / (runs + other), _LARGEST_NONCENTRALITY),
        runs + other - 2,
    )
    if noncentrality < 1e-12:
        return alpha
    # The square of a noncentral t is a noncentral F, which has both tails in one.
    return float(stats.ncf.sf(special.stdtrit(freedom, alpha / 2) ** 2, 1, freedom, noncentrality))


@functools.lru_cache(256)
def minimum_detectable_effect(runs: int, alpha: float = 0.05, *, other_runs: int | None = None) -> float:
    """The true difference, in standard deviations, that this many runs a group find four times in five."""

    def shortfall(effect: float) -> float:
        return power(effect, runs, alpha, other_runs=other_runs) - POWER

    enough = next((2.0**doublings for doublings in range(16) if shortfall(2.0**doublings) > 0), None)
    return math.inf if enough is None else float(optimize.brentq(shortfall, 0, enough, xtol=1e-10))


def seeds_needed(effect: float, alpha: float = 0.05) -> int | None:
    """The runs a group that find a true difference of `effect` standard deviations four times in five."""
    return _fewest(lambda runs: power(effect, runs, alpha) >= POWER)


def seeds_for_equivalence(margin: float, alpha: float = 0.05) -> int | None:
    """The runs a group with which `tost` shows equal means to be within `margin` standard deviations as often."""

    def is_enough(runs: int) -> bool:
        # Each of the two tests may fail half as often as is allowed, and they hardly ever fail together.
        freedom, shift = 2 * runs - 2, min(margin * math.sqrt(runs / 2), math.sqrt(_LARGEST_NONCENTRALITY))
        return bool(stats.nct.sf(-special.stdtrit(freedom, alpha), freedom, shift) >= (1 + POWER) / 2)

    return _fewest(is_enough)


def _fewest(is_enough: Callable[[int], bool]) -> int | None:
    too_few, enough = 1, 2
    while not is_enough(enough):
        if enough == MOST_SEEDS:
            return None
        too_few, enough = enough, min(2 * enough, MOST_SEEDS)
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if is_enough(middle) else (middle, enough)
    return enough
