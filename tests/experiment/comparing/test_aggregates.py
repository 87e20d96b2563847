import itertools
import json
import math

import numpy as np
import pytest

from canter.experiment import compare
from canter.experiment.comparing.aggregates import AGGREGATES, aggregate, round_numbers

pytestmark = pytest.mark.filterwarnings("ignore:.*(too narrow|one run)")

X = dict(a=[0.1, 0.5, 0.9, 1.3], b=[0, 0.2, 0.2, 2], c=[1, 1.1, 0.7, 3])
Y = dict(a=[0.1, 0.3, 0.4, 0.6], b=[0.2, 0.2, 0.5, 0.1], c=[0.8, 0.9, 1.5, 0.6])


def quick(*inputs, **options):
    return compare(*inputs, **{"normalize": "none", "resamples": 500} | options)


def values(result):
    return [getattr(result, key).value for key in AGGREGATES]


def test_values_worked_out_by_hand():
    result = quick({"x": X, "y": Y}, thresholds=[0, 0.2, 1])
    assert values(result.methods["x"]) == pytest.approx([0.733333, 0.7, 0.916667, 0.366667], abs=1e-6)
    assert values(result.methods["y"]) == pytest.approx([0.433333, 0.35, 0.516667, 0.525], abs=1e-6)
    assert values(result.pairs[0]) == pytest.approx([0.3, 0.35, 0.4, -0.158333], abs=1e-6)
    assert result.methods["x"].profile.value == pytest.approx([11 / 12, 8 / 12, 4 / 12])
    assert result.pairs[0].probability_of_improvement.value == pytest.approx(0.635417, abs=1e-6)
    assert quick({"x": [1, 2, 3, 4, 10, 100]}).methods["x"].iqm.value == 4.75


def rliable_values(x, y):
    """Of `[run, task]`."""
    peer = pytest.importorskip("rliable.metrics")
    return [getattr(peer, f"aggregate_{key}")(x) for key in AGGREGATES] + [peer.probability_of_improvement(x, y)]


@pytest.mark.parametrize(("runs", "tasks"), [(5, 7), (3, 2), (10, 1), (2, 13)])
def test_points_agree_with_rliable(runs, tasks):
    x, y = np.random.default_rng(runs).exponential(size=(2, runs, tasks)).round(1)
    found = aggregate({"x": x.T, "y": y[1:].T}, resamples=100)
    ours = [*found.estimates["x"].values(), found.differences["x", "y"]["probability_of_improvement"]]
    assert [each.value for each in ours] == pytest.approx(rliable_values(x, y[1:]))


def test_intervals_are_the_percentiles_of_every_possible_resample():
    x, y = np.array([[0.1, 0.5, 1.4], [0.2, 0.9, 2.3]]), np.array([[0.3, 1.0], [0.2, 1.7]])
    found = aggregate({"x": x, "y": y}, [0.6], confidence=0.77)

    def resamples(tasks):
        return np.array(list(itertools.product(*(itertools.product(each, repeat=len(each)) for each in tasks))))

    def iqm(samples):
        return np.sort(samples.reshape(len(samples), -1))[:, 1:-1].mean(1)

    xs, ys = resamples(x), resamples(y)
    wins = (1 + np.sign(xs[:, None, :, :, None] - ys[None, :, :, None, :])).mean((2, 3, 4)) / 2
    profile, differences = found.profiles["x"], found.differences["x", "y"]
    for ends, all_values in [
        (found.estimates["x"]["iqm"][1:], iqm(xs)),
        (found.estimates["x"]["mean"][1:], xs.mean((1, 2))),
        (found.estimates["x"]["optimality_gap"][1:], (1 - xs).clip(0).mean((1, 2))),
        ((*profile.low, *profile.high), (xs > 0.6).mean((1, 2))),
        (differences["iqm"][1:], iqm(xs)[:, None] - iqm(ys)),
        (differences["probability_of_improvement"][1:], wins),
    ]:
        for end, share in zip(ends, (0.115, 0.885)):
            least, most = np.quantile(all_values, [share - 0.005, share + 0.005])
            assert least - 1e-9 <= end <= most + 1e-9


def test_a_task_with_more_runs_has_no_more_weight():
    result = quick({"x": X | {"c": X["c"] * 3}, "y": Y}, thresholds=[0, 0.2, 1])
    plain = quick({"x": X, "y": Y}, thresholds=[0, 0.2, 1])
    assert values(result.methods["x"]) == pytest.approx(values(plain.methods["x"]))
    assert result.methods["x"].profile.value == pytest.approx(plain.methods["x"].profile.value)
    assert result.pairs[0].probability_of_improvement.value == pytest.approx(0.635417, abs=1e-6)


def test_no_order_name_or_further_method_moves_a_result():
    backwards = {task: scores[::-1] for task, scores in reversed(X.items())}
    result = quick({"x": X, "y": Y})
    assert result.to_json() == quick({"y": Y, "x": backwards}).to_json()
    assert quick({"z": X}).methods["z"].iqm == result.methods["x"].iqm != quick({"z": X}, seed=1).methods["z"].iqm


def test_equal_methods_are_resampled_apart():
    (pair,) = quick({"x": X, "y": X}).pairs
    assert pair.iqm.low < pair.iqm.value == 0 < pair.iqm.high


def test_one_run_gives_points_only_and_few_runs_a_warning():
    with pytest.warns(UserWarning) as caught:
        result = quick({"x": X | {"a": [1]}, "y": Y})
    assert [str(each.message) for each in caught] == result.notes
    assert "x has one run on a" in result.notes[1] and "y has fewer than five runs on every task" in result.notes[2]
    data = json.loads(result.to_json(), parse_constant=pytest.fail)
    assert data["methods"]["x"]["mean"] == {"value": pytest.approx(3.05 / 3), "low": None, "high": None}
    assert data["methods"]["y"]["mean"]["low"] < 0.5 and data["pairs"][0]["iqm"]["low"] is None
    assert data["tasks"]["a"]["tests"] is None and data["tasks"]["b"]["tests"]["detectable_corrected"]["alpha"] == 0.025


def test_unlike_tasks_are_not_averaged_without_a_scale():
    result = quick({"x": X, "y": Y}, normalize=None)
    assert np.isnan(values(result.methods["x"]) + values(result.pairs[0])).all() and result.methods["x"].profile is None
    assert result.pairs[0].probability_of_improvement.value == pytest.approx(0.635417, abs=1e-6)
    alone = quick({"x": {"a": X["a"]}}, normalize=None).methods["x"]
    assert alone.iqm.value == pytest.approx(0.7) and math.isnan(alone.optimality_gap.value)


def test_scores_and_the_margin_are_normalised_by_task():
    result = quick(
        {"x": {"a": [20, 30], "b": [-1, 3]}, "y": {"a": [0, 1], "b": [0, 1]}},
        normalize={"a": (10, 30), "b": (-1, 1)},
        margin=0.1,
    )
    assert values(result.methods["x"]) == pytest.approx([0.75, 0.875, 0.875, 0.375])
    assert [task.tests.equivalence.margin for task in result.tasks.values()] == pytest.approx([2, 0.2])
    assert quick({"x": {"Pong": [-20.7, 14.6]}}, normalize="atari").methods["x"].mean.value == 0.5


@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (0.31, 0.32), (-21, 500), (5, 5), (0, 0), (1e9, 1e9 + 1e-6), (-3, -3)]
)
def test_round_numbers_cover_a_range_in_few_steps(low, high):
    ticks = round_numbers(low, high, 5)
    assert ticks[0] <= low <= high <= ticks[-1] + 1e-6 and 2 <= len(ticks) <= 7 and (np.diff(ticks) > 0).all()
