import math

import mpmath
import numpy as np
import pytest

from canter.experiment.aggregate import aggregate_curves, aggregate_logs, estimate, t_quantile
from canter.experiment.errors import RunError
from canter.log import TrainerLogger


@pytest.mark.parametrize("freedom", [1, 2, 3, 4, 9, 30, 501])
@pytest.mark.parametrize("confidence", [0.5, 0.95, 0.999])
def test_the_t_quantile_is_that_of_the_incomplete_beta_function(freedom, confidence):
    t = t_quantile(confidence, freedom)
    outside = mpmath.betainc(freedom / 2, 0.5, 0, freedom / (freedom + t**2), regularized=True)
    assert float(outside) == pytest.approx(1 - confidence, rel=1e-8)


def test_estimates_worked_out_by_hand():
    assert estimate([1, 2, 6]) == pytest.approx([3, 3 - 4.302653 * math.sqrt(7 / 3), 3 + 4.302653 * math.sqrt(7 / 3)])
    # Winsorised, the eight are 2 2 2 3 5 6 6 6: their squared deviations sum to 26, and four scores are kept.
    half = 3.182446 * math.sqrt(26 / (4 * 3))
    assert estimate([1000, 0, 1, 2, 3, 5, 6, 7], "iqm") == pytest.approx([4, 4 - half, 4 + half])
    assert estimate([5]) == pytest.approx([5, math.nan, math.nan], nan_ok=True)
    assert np.isnan(estimate([1, 2, 3, math.nan], "iqm", "bootstrap")).all()


@pytest.mark.parametrize(
    ("statistic", "interval", "runs", "least"),
    [
        *(("mean", "t", runs, 0.935) for runs in (2, 10)),
        *(("iqm", "t", runs, 0.925) for runs in (5, 10)),
        *((statistic, "bootstrap", 10, 0.925) for statistic in ("mean", "iqm")),
    ],
)
def test_intervals_cover_the_truth_as_often_as_they_claim(statistic, interval, runs, least):
    """Each step of a band is a study of its own."""
    studies = np.random.default_rng(0).normal(size=(4, runs, 500))
    bands = [aggregate_curves([(range(500), run) for run in table], statistic, interval) for table in studies]
    assert least < np.mean([(band.low < 0) & (band.high > 0) for band in bands]) < 0.975


def test_the_bootstrap_is_seeded_and_does_not_depend_on_the_order_of_the_runs():
    scores = np.random.default_rng(0).normal(size=12)
    first = estimate(scores, "iqm", "bootstrap")
    assert first == estimate(scores[::-1], "iqm", "bootstrap") != estimate(scores, "iqm", "bootstrap", seed=1)


def test_runs_meet_on_the_steps_that_all_cover_and_a_short_one_is_named():
    with pytest.warns(UserWarning, match="ends at step 30, as short does. Other runs go on to 100"):
        band = aggregate_curves([([0, 20, 100], [0, 20, 100]), ([10, 30, 30], [0, 99, 40])], names=["long", "short"])
    assert (band.steps.tolist(), band.curves.tolist()) == ([10, 20, 30], [[10, 20, 30], [0, 20, 40]])
    assert band.value.tolist() == [5, 20, 35]


@pytest.mark.parametrize(
    ("curves", "options", "message"),
    [
        ([], {}, "no runs"),
        ([([1, 2], [0, 0]), ([3, 4], [0, 0])], {}, "run 0 ends at step 2, before run 1 begins"),
        ([([1, 2, 1], [0, 0, 0])], {}, "go back from 2 to 1"),
        ([([1, 2], [0])], {}, "a step for each value"),
        ([([1], [0])], {"statistic": "iqn"}, "Did you mean iqm"),
        ([([1], [0])], {"confidence": 95}, "such as 0.95"),
    ],
)
def test_what_cannot_be_aggregated_says_why(curves, options, message):
    with pytest.raises(RunError, match=message):
        aggregate_curves(curves, **options)


def test_a_folder_of_trainers_logs_in_any_formats_is_aggregated(tmp_path):
    for offset, name in enumerate(["csv", "json", "log"]):
        logger = TrainerLogger(tmp_path / name, [name])
        for step in (0, 10):
            logger.log_test_data({"returns_stat": {"mean": step + offset}}, step)
        logger.finalize()
    band = aggregate_logs(tmp_path)
    assert (band.runs, band.steps.tolist(), band.value.tolist()) == (3, [0, 10], [1, 11])
