"""Whether the methods differ on each task, and what it would take to tell."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from canter.experiment.aggregate import Estimate, estimate
from canter.experiment.comparing import significance
from canter.experiment.comparing.significance import Anova, holm

Groups = Mapping[str, Sequence[float]]
"""One task's scores, by method."""

VERDICTS = ("different", "equivalent", "inconclusive")


class Test(NamedTuple):
    f: float
    df_between: float
    df_within: float
    p: float
    basis: str
    adjusted_p: float
    """By Holm's method, over the tasks that were tested."""


class Equivalence(NamedTuple):
    margin: float
    """In the task's own units."""
    p: float
    """The largest of any two methods'."""
    adjusted_p: float
    holds: bool
    seeds_needed: int | None
    """To show it four times in five, if the methods do not differ at all."""


class Detectable(NamedTuple):
    """The smallest true difference that would be found four times in five."""

    alpha: float
    deviations: float
    score: float


class Tests(NamedTuple):
    """`difference`, `detectable` and `seeds_needed` are about the methods with the highest and the lowest mean."""

    anova: Test
    eta_squared: float
    welch: Test
    equivalence: Equivalence | None
    highest: str
    lowest: str
    difference: Estimate
    detectable: Detectable
    detectable_corrected: Detectable
    """At alpha over the number of tasks, which is what Holm's method asks of the clearest one."""
    seeds_needed: int | None
    """For each method, to find a true difference of the size seen at that level. None past a million."""


class TaskResult(NamedTuple):
    """Scores are in the task's own units."""

    scores: dict[str, list[float]]
    means: dict[str, Estimate]
    """With Student's intervals."""
    verdict: str | None
    """One of `VERDICTS`, or None for a single method."""
    tests: Tests | None
    """None unless there are two methods or more, each with two runs or more."""


def adjusted(tests: Mapping[str, Anova]) -> dict[str, Test]:
    p_values = holm([test.p for test in tests.values()])
    return {task: Test(*test, p) for (task, test), p in zip(tests.items(), p_values)}


def judge(
    tasks: Mapping[str, Groups],
    alpha: float = 0.05,
    margins: Mapping[str, float] | None = None,
    confidence: float = 0.95,
) -> dict[str, TaskResult]:
    """`margins` are each task's, in its own units."""
    tested = {task: groups for task, groups in tasks.items() if len(groups) > 1 and min(map(len, groups.values())) > 1}
    anovas = adjusted({task: significance.one_way_anova(groups.values()) for task, groups in tested.items()})
    welches = adjusted({task: significance.welch_anova(groups.values()) for task, groups in tested.items()})
    equivalences = _equivalences(tested, margins, alpha) if margins else {}
    results = {}
    for task, groups in tasks.items():
        verdict, tests = "inconclusive" if len(groups) > 1 else None, None
        if task in tested:
            tests = _tests(groups, anovas[task], welches[task], equivalences.get(task), alpha, len(tested), confidence)
            if tests.welch.adjusted_p < alpha:
                verdict = "different"
            elif tests.equivalence and tests.equivalence.holds:
                verdict = "equivalent"
        means = {method: estimate(scores, confidence=confidence) for method, scores in groups.items()}
        results[task] = TaskResult({method: list(scores) for method, scores in groups.items()}, means, verdict, tests)
    return results


def _equivalences(tasks: Mapping[str, Groups], margins: Mapping[str, float], alpha: float) -> dict[str, Equivalence]:
    """Methods are equivalent only if every two are, and a claim that needs all of its tests needs no correction."""
    pairs = {task: list(itertools.combinations(groups.values(), 2)) for task, groups in tasks.items()}
    p_values = {task: max(significance.tost(*pair, margins[task]) for pair in pairs[task]) for task in tasks}
    found = {}
    for (task, p), adjusted_p in zip(p_values.items(), holm(list(p_values.values()))):
        deviation = max(significance.pooled_deviation(*pair) for pair in pairs[task])
        seeds = significance.seeds_for_equivalence(_in_deviations(margins[task], deviation), alpha / len(tasks))
        holds = adjusted_p < alpha
        found[task] = Equivalence(margins[task], p, adjusted_p, holds, seeds if holds else _more(seeds, tasks[task]))
    return found


def _tests(
    groups: Groups,
    anova: Test,
    welch: Test,
    equivalence: Equivalence | None,
    alpha: float,
    tasks: int,
    confidence: float,
) -> Tests:
    lowest, *_, highest = sorted(groups, key=lambda method: math.fsum(groups[method]) / len(groups[method]))
    pair = groups[highest], groups[lowest]
    difference, deviation = significance.welch_interval(*pair, confidence), significance.pooled_deviation(*pair)

    def detectable(level: float) -> Detectable:
        effect = significance.minimum_detectable_effect(len(pair[0]), level, other_runs=len(pair[1]))
        return Detectable(level, effect, effect * deviation if deviation else math.nan)

    if not difference.value:
        seeds = None
    elif deviation:
        seeds = significance.seeds_needed(difference.value / deviation, alpha / tasks)
    else:  # only a permutation test applies, and it has no p below that of the runs as they are and their mirror image
        seeds = next(runs for runs in itertools.count(2) if 2 / math.comb(2 * runs, runs) < alpha / tasks)
    return Tests(
        anova,
        significance.eta_squared(groups.values()),
        welch,
        equivalence,
        highest,
        lowest,
        difference,
        detectable(alpha),
        detectable(alpha / tasks),
        seeds if welch.adjusted_p < alpha else _more(seeds, groups),
    )


def _in_deviations(size: float, deviation: float) -> float:
    return size / deviation if deviation else math.inf


def _more(seeds: int | None, groups: Groups) -> int | None:
    """The seeds at hand have not been enough, whatever a formula for equal variances says."""
    return seeds and max(seeds, min(map(len, groups.values())) + 1)
