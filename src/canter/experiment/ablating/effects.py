"""From each arm's scores to effects with intervals. All arms have the same seeds, so runs are compared in pairs."""

import dataclasses
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from canter.experiment.ablating.plan import Change, Plan
from canter.experiment.aggregate import Estimate, estimate
from canter.experiment.comparing.significance import holm, tost, welch_anova

ALPHA = 0.05
ALL, REST = "all at once", "interaction"
Verdict = Literal["better", "worse", "equivalent", "inconclusive", "identical", "not run"]
Scores = Mapping[str, Mapping[int, float]]
"""By the name of the arm, and then by the number of the seed, from 0."""


@dataclasses.dataclass(frozen=True)
class Effect:
    """Of one option on one task, or of `ALL` of them, or the `REST` of that once the single effects are taken away."""

    env: str
    option: str
    old: Any = None
    new: Any = None
    gains: tuple[float, ...] = ()
    """For each seed, the score with the change less the score without."""
    remark: str = ""
    p_holm: float | None = None
    """Adjusted over all the tests of the ablation, as is `p_equivalent`."""
    p_equivalent: float | None = None

    @property
    def gain(self) -> Estimate | None:
        """The mean, with its 95% interval, which is not adjusted. One seed has NaN for its ends."""
        return estimate(self.gains) if self.gains else None

    @property
    def is_tested(self) -> bool:
        return len(self.gains) > 1 and any(self.gains)

    @property
    def p(self) -> float | None:
        """Of a paired t test, which is Welch's against a constant. Equal gains get the sign test's."""
        if not self.is_tested:
            return None
        is_constant = len(set(self.gains)) == 1
        return 2.0 ** (1 - len(self.gains)) if is_constant else welch_anova([self.gains, (0, 0)]).p

    @property
    def is_equivalent(self) -> bool:
        return self.p_equivalent is not None and self.p_equivalent < ALPHA

    @property
    def verdict(self) -> Verdict:
        if not self.gains:
            return "not run"
        if not any(self.gains):
            return "identical"
        if self.p_holm is not None and self.p_holm < ALPHA:
            return "better" if statistics.fmean(self.gains) > 0 else "worse"
        return "equivalent" if self.is_equivalent else "inconclusive"


def effects_on(plan: Plan, scores: Scores, seeds: int) -> list[Effect]:
    """A seed on which either run has no score is left out of that effect, which says so."""
    start = scores[str(plan.start.variant)]

    def effect(change: Change, weights: Mapping[str, int]) -> Effect:
        whole = [seed for seed in start if all(seed in scores[name] for name in weights)]
        gains = [sum(weight * (scores[name][seed] - start[seed]) for name, weight in weights.items()) for seed in whole]
        remark = f"{seeds - len(whole)} of {seeds} seeds have no score" if len(whole) < seeds else ""
        return Effect(plan.env, *change, tuple(gains), remark)

    trained = [plan.name_of(arm.change) for arm in plan.arms if arm.settings is not None]
    effects = [
        effect(arm.change, {plan.name_of(arm.change): 1})
        if arm.settings is not None
        else Effect(plan.env, *arm.change, remark=arm.remark)
        for arm in plan.arms
    ]
    end = str(plan.end.variant)
    effects.append(effect(Change(ALL, plan.start.variant, end), {end: 1}))
    if plan.is_whole and trained:
        effects.append(effect(Change(REST, None, None), {end: 1} | dict.fromkeys(trained, -1)))
    return effects


def adjusted(effects: Sequence[Effect], margin: float | None) -> list[Effect]:
    tested = [effect for effect in effects if effect.is_tested]
    different = iter(holm([effect.p or 0.0 for effect in tested]))
    alike = iter([] if margin is None else holm([tost(effect.gains, (0, 0), margin) for effect in tested]))
    return [
        dataclasses.replace(effect, p_holm=next(different), p_equivalent=next(alike, None))
        if effect.is_tested
        else effect
        for effect in effects
    ]
