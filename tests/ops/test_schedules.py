import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common import utils as peer

from canter.ops import schedules
from canter.ops.schedules import FloatSchedule, LinearSchedule, TableSchedule, tabulate, value_at

PROGRESS = [0.0, 1.0, *np.random.default_rng(0).random(500).tolist()]


@pytest.mark.parametrize(
    ("name", "args"),
    [("LinearSchedule", (1.0, 0.05, 0.3)), ("ConstantSchedule", (0.2,)), ("FloatSchedule", (3,))],
)
def test_schedules_match_the_peers(name, args):
    ours, theirs = getattr(schedules, name)(*args), getattr(peer, name)(*args)
    assert [ours(p) for p in PROGRESS] == [theirs(p) for p in PROGRESS]
    assert repr(ours) == repr(theirs)


def test_linear_schedule_of_no_length_is_at_its_end():
    assert LinearSchedule(1.0, 0.1, 0.0)(1.0) == 0.1


def test_numbers_and_functions_give_python_floats():
    for source in (np.float32(0.5), 0.5, lambda p: np.float32(2 * p)):
        for value in (FloatSchedule(source)(0.25), value_at(source, 0.25)):
            assert type(value) is float and value == 0.5
    with pytest.raises(AssertionError, match="float or a callable"):
        FloatSchedule("3e-4")


@pytest.mark.parametrize(
    ("name", "args", "halfway"),
    [("get_schedule_fn", (2,), 2), ("get_linear_fn", (4, 0, 1), 2), ("constant_fn", (7,), 7)],
)
def test_former_spellings_work_and_warn(name, args, halfway):
    with pytest.warns(UserWarning, match="deprecated"):
        assert getattr(schedules, name)(*args)(0.5) == halfway


@pytest.mark.parametrize("function", [lambda _: 3e-4, lambda p: 3e-4 * p, lambda _: 0.0])
def test_constant_and_proportional_functions_become_two_exact_points(function):
    table = tabulate(function)
    assert table.progress == [0.0, 1.0]
    assert [table(p) for p in PROGRESS] == [function(p) for p in PROGRESS]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=6))
def test_step_functions_are_exact_on_both_sides_of_each_jump(jumps):
    def steps(progress):
        return 0.01 ** sum(progress <= jump for jump in jumps)

    table = tabulate(steps)
    beside = [math.nextafter(jump, side) for jump in jumps for side in (0, 1)]
    for progress in [*PROGRESS, *jumps, *beside]:
        assert table(progress) == steps(progress)


@pytest.mark.parametrize(
    "function",
    [
        lambda p: 0.5 + 0.5 * math.cos(math.pi * (1 - p)),
        lambda p: min((1 - p) / 1e-4, p),  # a warm-up shorter than the first grid
        lambda p: math.exp(-10 * (1 - p)),
        lambda p: (20 * p) % 1,
        math.sqrt,
    ],
)
def test_curves_are_close(function):
    table = tabulate(function)
    for progress in [*PROGRESS, 1 - 5e-5]:
        assert table(progress) == pytest.approx(function(progress), abs=2e-6)


def test_points_without_a_value_are_left_out():
    assert tabulate(lambda p: 1 / p)(0.5) == 2.0
    with pytest.raises(ValueError, match="no finite value"):
        tabulate(lambda _: math.nan)


def test_table_is_level_beyond_its_ends_and_checks_its_points():
    assert [TableSchedule([0.25, 0.75], [1, 3])(p) for p in (0, 0.5, 2)] == [1, 2, 3]
    with pytest.raises(ValueError, match="increasing"):
        TableSchedule([1, 0], [1, 3])
