import math

import numpy as np
import pytest
from scipy import stats

from benchmarks.false_alarms import CASES, false_alarms
from canter.experiment.comparing import significance as sig
from canter.experiment.comparing.verdicts import judge

A, B, C, ZEROS = [10, 12, 11, 14, 13], [15, 14, 19, 13, 20], [11, 10, 12, 11, 11.5], [0] * 5


def near(expected, tolerance=1e-6):
    return pytest.approx(expected, abs=tolerance)


def test_both_anovas_give_published_values():
    assert sig.one_way_anova([A, B, C])[:4] == near([8.717647, 2, 12, 0.004591])
    assert sig.eta_squared([A, B, C]) == near(0.592326)
    assert sig.welch_anova([A, B, C])[:4] == near([6.046847, 2, 6.483601, 0.032958])


def test_groups_of_unlike_sizes_and_spreads_agree_with_scipy():
    rng = np.random.default_rng(0)
    groups = [rng.normal(size=size) * size for size in (2, 7, 4, 11)]
    assert sig.one_way_anova(groups).p == pytest.approx(stats.f_oneway(*groups).pvalue)
    welch = stats.ttest_ind(*groups[1:3], equal_var=False)
    assert sig.welch_anova(groups[1:3]).p == pytest.approx(welch.pvalue)
    assert sig.welch_interval(*groups[1:3])[1:] == pytest.approx(tuple(welch.confidence_interval()))


def test_one_constant_group_takes_the_limit_of_welchs_test():
    assert sig.welch_anova([ZEROS, A]) == (near(288), 1, near(4), near(7.06935e-5, 1e-10), "limit")
    limit = sig.welch_anova([A, ZEROS, B])
    assert limit == (near(188.1237, 1e-4), 2, near(5.333333), near(1.13353e-5, 1e-10), "limit")
    assert sig.welch_anova([A, [0, 0, 0, 0, 1e-9], B]).p == pytest.approx(limit.p)


def test_several_constant_groups_are_permuted_and_equal_scores_are_no_evidence():
    for test in (sig.welch_anova, sig.one_way_anova):
        assert test([ZEROS, [1] * 5])[3:] == (pytest.approx(2 / 252), "permutation")
        assert test([[0.1] * 3, [0.1] * 7])[3:] == (1, "constant")
    # Wherever the one large score is dealt, the groups are as far apart.
    assert sig.welch_anova([[0] * 3, [0] * 3, [0, 0, 9]])[3:] == (1, "permutation")


def test_holm():
    assert sig.holm([0.01, 0.04, 0.03, 0.005, 0.5]) == near([0.04, 0.09, 0.09, 0.025, 0.5])
    assert sig.holm([0.6, 0.7]) == [1, 1]


def test_equivalence():
    assert [sig.tost(A, C, 2), sig.tost(C, A, 3), sig.welch_anova([A, C]).p] == near([0.105668, 0.019065, 0.295375])
    assert sig.welch_interval(A, C, 0.9)[1:] == near([-0.633188, 2.433188])
    assert sig.tost(A, C, 2.433188) == near(0.05)


def test_power_and_the_smallest_effect():
    for alpha, effects in {0.05: [3.0709, 2.0244, 1.3249, 0.9091], 0.05 / 56: [8.9701, 3.9984, 2.2018, 1.4204]}.items():
        assert [sig.minimum_detectable_effect(runs, alpha) for runs in (3, 5, 10, 20)] == near(effects, 1e-4)
    assert [sig.power(1, 5), sig.power(0, 5), sig.power(1e200, 2)] == near([0.286295, 0.05, 1])
    assert [sig.seeds_needed(effect) for effect in (1, -0.5, 100, 1e-4)] == [17, 64, 2, None]


def test_the_seeds_for_equivalence_show_it_four_times_in_five():
    runs, rng = sig.seeds_for_equivalence(1), np.random.default_rng(0)
    assert 0.78 < np.mean([sig.tost(*rng.normal(size=(2, runs)).tolist(), 1) < 0.05 for _ in range(2000)]) < 0.85


@pytest.mark.parametrize("groups", [[A], [A, [1]], [A, [1, math.nan]]])
def test_what_cannot_be_tested_is_refused(groups):
    with pytest.raises(ValueError, match="at least two"):
        sig.welch_anova(groups)


def test_each_kind_of_verdict():
    close = [10, 10.01, 10.02, 9.99, 9.98]
    tasks = {
        "far": {"a": A, "b": [score + 20 for score in A]},
        "small": {"a": close, "b": [score + 0.2 for score in close]},
        "alike": {"a": close, "b": [score + 0.001 for score in close]},
        "noisy": {"a": A, "b": C},
        "single": {"a": A, "b": [1000]},
    }
    found = judge(tasks, margins=dict.fromkeys(tasks, 1))
    verdicts = [task.verdict for task in found.values()]
    assert verdicts == ["different", "different", "equivalent", "inconclusive", "inconclusive"]
    assert [found[task].tests.equivalence.holds for task in ("far", "small")] == [False, True]
    assert found["single"].tests is None and judge(tasks)["alike"].verdict == "inconclusive"
    noisy, deviation = found["noisy"].tests, math.sqrt((2.5 + 0.55) / 2)
    assert noisy.detectable.score == near(2.0244 * deviation, 1e-3) and noisy.detectable_corrected.alpha == 0.05 / 4
    powers = [sig.power(0.9 / deviation, noisy.seeds_needed + more, 0.05 / 4) for more in (-1, 0)]
    assert powers[0] < 0.8 <= powers[1]


def test_three_methods_are_equivalent_only_if_every_two_are():
    close = np.array([0, 0.01, 0.02, -0.01, -0.02])
    groups = {"a": close - 0.6, "b": close, "c": close + 0.6}
    assert [judge({"t": groups}, margins={"t": each})["t"].tests.equivalence.holds for each in (1, 1.3)] == [
        False,
        True,
    ]


def test_studies_with_no_true_difference_seldom_flag_any_task():
    """Of 56 tasks, with three methods of five runs. A true rate of 5% is under 7.5% in 99 of 100 such samples."""
    rates = false_alarms(CASES["normal"], methods=3, runs=5, studies=400)
    assert rates.uncorrected > 0.9 and 0.01 < rates.one_way < 0.075 and 0.01 < rates.verdict < 0.075
