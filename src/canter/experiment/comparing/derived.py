"""Knowing by its numbers a row or a column that sums up the others, whatever language it is named in."""

import math
from collections.abc import Callable
from decimal import Decimal
from statistics import fmean, median, pstdev, stdev

from canter.experiment.comparing import names
from canter.experiment.comparing.scores import Score, note
from canter.experiment.errors import shown

Statistic = Callable[[list[float]], float]

_ROLES = ("task", "run", "method")
_CENTRES: dict[str, Statistic] = {"mean": fmean, "median": median, "sum": math.fsum}
_SPREADS: dict[str, Statistic] = {
    "standard deviation": stdev,
    "population standard deviation": pstdev,
    "standard error": lambda values: stdev(values) / math.sqrt(len(values)),
    "least": min,
    "greatest": max,
}
"""These count only beside a centre, since a real task may well have the least score in every run."""
_LARGEST_CHANCE = 0.01
"""That real scores agree so well with a centre of the others."""


def without_derived(scores: list[Score], table: str) -> list[Score]:
    """Less the last tasks, runs or methods, if each of those is a statistic of all that come before them."""
    if not all(abs(score.value) < 1e50 for score in scores):  # which is refused later, with its place
        return scores
    for role in _ROLES:
        labels = list(dict.fromkeys(getattr(score, role) for score in scores))
        for first in range(max(2, len(labels) - len(_CENTRES | _SPREADS)), len(labels)):
            if not (found := _statistics(scores, role, labels[first:])):
                continue
            for label, statistic in found.items():
                note(
                    f"In {table}, {shown(label)} is passed over, since it is the {statistic} of the {role}s before it. "
                    f"If it is a {role} of its own, put it first."
                )
            scores = [score for score in scores if getattr(score, role) not in found]
            break
    return scores


def _statistics(scores: list[Score], role: str, labels: list[str]) -> dict[str, str] | None:
    """Which statistic of the rest each label is, if all are one."""
    if not all(map(_could_be_summary, labels)):
        return None
    rest = [score for score in scores if getattr(score, role) not in labels]
    found, is_sure = {}, False
    for label in labels:
        own = [score for score in scores if getattr(score, role) == label]
        for name, statistic in (_CENTRES | _SPREADS).items():
            if (chance := _chance(own, rest, role, statistic)) is not None:
                found[label], is_sure = name, is_sure or (name in _CENTRES and chance < _LARGEST_CHANCE)
                break
        else:
            return None
    return found if is_sure else None


def _could_be_summary(label: str | None) -> bool:
    if not label or any(map(str.isdigit, label)):
        return False
    return not (names.looks_like_task(label) or names.looks_like_method(label))


def _chance(own: list[Score], rest: list[Score], role: str, statistic: Statistic) -> float | None:
    """Roughly, that scores in the range of the rest agree as well with the statistic. None if these do not agree."""
    chances = {}
    for score in own:
        shared = [(other, label) for other in _ROLES if other != role and (label := getattr(score, other))]
        values = [peer.value for peer in rest if all(getattr(peer, other) == label for other, label in shared)]
        if len(values) < 2:
            return None
        roundings = len(values) if statistic is math.fsum else 1
        slack = (_last_digit(score.value) + roundings * min(map(_last_digit, values))) / 2 + 1e-9 * abs(score.value)
        if abs(statistic(values) - score.value) > slack:
            return None
        chances[tuple(values)] = 2 * slack / max(max(values) - min(values), 2 * slack)  # a repeat is no more evidence
    return math.prod(chances.values())


def _last_digit(value: float) -> float:
    """What that is worth: 0.01 for 3.25, and 1 for 300."""
    return 10.0 ** min(int(Decimal(repr(value)).normalize().as_tuple().exponent), 0)
