import optuna
import pytest

from canter.experiment.errors import RunError
from canter.experiment.tuning.ranges import as_range


def draws(text, count=60):
    study, one = optuna.create_study(sampler=optuna.samplers.RandomSampler(0)), as_range("key", text)
    return [one.draw(study.ask(), "key") for _ in range(count)]


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("int(-1, 2)", [-1, 0, 1, 2]),
        (" POW2( 4,32 )", [4, 8, 16, 32]),
        ("logint(1, 3e0)", [1, 2, 3]),
        ("int(1, 2, constant, lin)", [1, 2, "lin_1", "lin_2"]),
        ("[[64,64], dict(pi=[8]), none, ReLU]", [[64, 64], {"pi": [8]}, None, "ReLU"]),
    ],
)
def test_a_range_gives_all_its_values_and_no_other(text, values):
    assert set(map(repr, draws(text))) == set(map(repr, values))


@pytest.mark.parametrize(
    ("text", "low", "middle", "high"),
    [("uniform(-1, 3)", -1, 1, 3), ("log(1e-6, 1)", 1e-6, 1e-3, 1), ("near1(0.9, 0.99999)", 0.9, 0.999, 0.99999)],
)
def test_half_of_the_draws_lie_on_each_side_of_the_middle(text, low, middle, high):
    values = draws(text, 200)
    assert low <= min(values) and max(values) <= high
    assert 80 < sum(value < middle for value in values) < 120


@pytest.mark.parametrize(
    ("text", "value"),
    [("pow2(4, 64)", 16), ("near1(0.5, 0.9)", 0.75), ("log(0.1, 1, constant, lin)", "lin_0.5"), ("[[1], [2]]", [2])],
)
def test_a_value_is_drawn_from_its_own_place(text, value):
    one = as_range("key", text)
    assert one.draw(optuna.trial.FixedTrial(one.place("key", value)), "key") == value
    assert as_range("key", str(one)) == one
    assert [one.place("key", outside) for outside in (None, 100, 0, "ou_0.5", [3])] == [{}] * 5


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (0.5, "cannot be searched over 0.5"),
        ("loguniform(1, 2)", "Did you mean uniform"),
        ("log(0, 1)", "above 0"),
        ("uniform(0,5, 0,9)", "with a point for decimals"),
        ("uniform(1)", "two numbers"),
        ("uniform(0, inf)", "finite"),
        ("uniform(2, 1)", "is empty"),
        ("int(0.5, 2)", "whole"),
        ("pow2(3, 8)", "powers of two"),
        ("near1(0.9, 1)", "below 1"),
        ("log(1, 2, linear)", "Did you mean lin"),
        ([], "from 1 to"),
        ([1, 1.0], "twice"),
        ([print], "not plain data"),
    ],
)
def test_a_bad_range_is_refused_with_its_cause(given, cause):
    with pytest.raises(RunError, match=cause):
        as_range("key", given)
