"""Knowing by its numbers a row or a column that sums up the others, whatever language it is named in."""

import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from statistics import fmean, median, pstdev, stdev
from typing import NamedTuple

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
_SURE, _SUSPECT = 1e-4, 0.01
"""The chances of a coincidence below which a label is passed over, and below which it is kept with a warning."""


class _Match(NamedTuple):
    statistic: str
    chance: float
    """Roughly, that real scores agree as well with the statistic."""
    is_sure: bool


def without_derived(scores: list[Score], table: str) -> list[Score]:
    """Less the last tasks, runs or methods, if each of those is beyond doubt a statistic of all that come before."""
    if not all(abs(score.value) < 1e50 for score in scores):  # which is refused later, with its place
        return scores
    for role in _ROLES:
        while _has_sure(found := _last_statistics(scores, role)):
            for label, match in found.items():
                note(
                    f"In {table}, {shown(label)} is passed over, since it is the {match.statistic} of the {role}s "
                    f"before it. If it is a {role} of its own, put it first."
                )
            scores = [score for score in scores if getattr(score, role) not in found]
        for label, match in found.items():
            note(
                f"In {table}, {shown(label)} counts as a {role}, although it equals the {match.statistic} of those "
                "before it, which may be chance. If it only sums them up, delete it."
            )
    return scores


def _has_sure(found: dict[str, _Match]) -> bool:
    return any(match.is_sure for match in found.values())


def _last_statistics(scores: list[Score], role: str) -> dict[str, _Match]:
    """The fewest last labels that are surely statistics of the rest or, failing that, the fewest that may be."""
    labels = list(dict.fromkeys(getattr(score, role) for score in scores))
    suspects: dict[str, _Match] = {}
    for first in reversed(range(max(2, len(labels) - len(_CENTRES | _SPREADS)), len(labels))):
        found = _statistics(scores, role, labels[first:])
        if _has_sure(found):
            return found
        if not suspects and any(match.chance < _SUSPECT for match in found.values()):
            suspects = found
    return suspects


def _statistics(scores: list[Score], role: str, labels: list[str]) -> dict[str, _Match]:
    """Which statistic of the rest each label is. Empty unless all are one."""
    if not all(map(_could_be_summary, labels)):
        return {}
    rest, found = [score for score in scores if getattr(score, role) not in labels], {}
    for label in labels:
        own = [score for score in scores if getattr(score, role) == label]
        if not (match := next(filter(None, (_match(own, rest, role, name) for name in _CENTRES | _SPREADS)), None)):
            return {}
        found[label] = match
    return found


def _could_be_summary(label: str | None) -> bool:
    if not label or any(map(str.isdigit, label)):
        return False
    return not (names.looks_like_task(label) or names.looks_like_method(label))


def _match(own: list[Score], rest: list[Score], role: str, name: str) -> _Match | None:
    """None unless each of these scores is that statistic of its peers in the rest."""
    statistic, chances, spans_others = (_CENTRES | _SPREADS)[name], {}, False
    for score in own:
        shared = {other: label for other in _ROLES if other != role and (label := getattr(score, other))}
        peers = [peer for peer in rest if all(getattr(peer, other) == label for other, label in shared.items())]
        if len(values := [peer.value for peer in peers]) < 2:
            return None
        roundings = len(values) if statistic is math.fsum else 1
        slack = (_last_digit(score.value) + roundings * min(map(_last_digit, values))) / 2 + 1e-9 * abs(score.value)
        if abs(statistic(values) - score.value) > slack:
            return None
        if name in _CENTRES:
            chances[tuple(sorted(values))] = _chance(score.value, values, slack)  # a repeat is no more evidence
        spans_others |= any(all(getattr(peer, other) for peer in peers) for other in {*_ROLES} - {role, *shared})
    chance, witnesses = math.prod(chances.values()), sum(each < 1 for each in chances.values())
    # One number proves nothing, however many digits it has, unless it also lacks a label that real scores have.
    return _Match(name, chance, chance < _SUSPECT if spans_others else chance < _SURE and witnesses > 1)


def _chance(value: float, values: list[float], slack: float) -> float:
    """That a score in the range of `values`, and as round as they are, falls within `slack` of a given one."""
    if values.count(value) > 1 or any(abs(value - end) <= slack for end in (min(values), max(values))):
        return 1.0  # runs that fail, or that reach the best score, tie all the time
    exact = [Fraction(str(each)) for each in (value, *values)]
    scale = math.lcm(*(each.denominator for each in exact))
    width = max(2 * slack, math.gcd(*(int(each * scale) for each in exact)) / scale)
    return width / max(max(values) - min(values), width)


def _last_digit(value: float) -> float:
    """What that is worth: 0.01 for 3.25, and 1 for 300."""
    return 10.0 ** min(int(Decimal(repr(value)).normalize().as_tuple().exponent), 0)
