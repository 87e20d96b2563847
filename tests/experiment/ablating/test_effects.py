import numpy as np
import pytest
from scipy import stats

from canter.experiment.ablating.effects import ALL, REST, Effect, adjusted, effects_on
from canter.experiment.ablating.plan import Arm, Change, Plan
from canter.experiment.settings import Settings


def settings(variant):
    return Settings("ppo", "Task-v0", 100, 0, 1, False, {"variant": variant}, {})


ARMS = [Arm(Change("a", 0, 1), settings("sb3")), Arm(Change("b", "x", "y"), settings("sb3"))]
PLAN = Plan(settings("sb3"), settings("cleanrl"), [*ARMS, Arm(Change("c", 1, 2), None, "idle")], True)
SCORES = {"sb3": [10, 30, 20, 60], "sb3+a=1": [12, 33, 21, 62], "sb3+b=y": [15, 20, 25, 50], "cleanrl": [9, 31, 40, 60]}


def effects_of(scores, plan=PLAN, margin=None):
    by_seed = {name: {n: x for n, x in enumerate(row) if x is not None} for name, row in scores.items()}
    return {each.option: each for each in adjusted(effects_on(plan, by_seed, len(scores["sb3"])), margin)}


def test_effects_are_those_of_paired_t_tests_with_holms_correction():
    effects = effects_of(SCORES)
    for option, name in {"a": "sb3+a=1", "b": "sb3+b=y", ALL: "cleanrl"}.items():
        test = stats.ttest_rel(SCORES[name], SCORES["sb3"])
        assert effects[option].p == pytest.approx(test.pvalue)
        assert effects[option].gain[1:] == pytest.approx(tuple(test.confidence_interval()))
    assert effects["a"].gain.value == 2 and effects["a"].p_holm == pytest.approx(4 * effects["a"].p)
    assert effects["a"].p < 0.05 and effects["a"].verdict == "inconclusive"
    assert effects[REST].gains == (-8, 8, 14, 8)
    assert (effects["c"].verdict, effects["c"].gain, effects["c"].remark) == ("not run", None, "idle")


def test_a_seed_without_a_score_leaves_its_pair_out_and_says_so():
    effects = effects_of(SCORES | {"sb3+a=1": [12, None, 21, 62]})
    assert (effects["a"].gains, effects["a"].remark) == ((2, 1, 2), "1 of 4 seeds have no score")
    assert len(effects["b"].gains) == 4 and effects[REST].gains == (-8, 14, 8)


def test_some_of_the_options_give_no_interaction():
    assert REST not in effects_of(SCORES, Plan(PLAN.start, PLAN.end, ARMS[:1], False))


@pytest.mark.parametrize(
    ("gains", "margin", "verdict"),
    [
        ((0, 0, 0), 1, "identical"),
        ((5,), None, "inconclusive"),
        ((1,) * 5, None, "inconclusive"),  # two of the 32 ways to choose signs are as extreme
        ((-1,) * 6, None, "worse"),
        ((4, 5, 6, 5), None, "better"),
        ((0.1, -0.1, 0.2, -0.2), None, "inconclusive"),
        ((0.1, -0.1, 0.2, -0.2), 1, "equivalent"),
        ((3, -3, 2, -2), 1, "inconclusive"),
    ],
)
def test_verdicts(gains, margin, verdict):
    assert adjusted([Effect("Task-v0", "a", gains=gains)], margin)[0].verdict == verdict


def test_with_no_true_effect_few_ablations_flag_any():
    rng, flagged = np.random.default_rng(0), 0
    for _ in range(400):
        luck = 3 * rng.normal(size=8)  # of the seed, in every arm
        effects = effects_of({name: luck + rng.normal(size=8) for name in SCORES})
        flagged += any(effect.verdict in ("better", "worse") for effect in effects.values())
    assert 4 <= flagged <= 28
