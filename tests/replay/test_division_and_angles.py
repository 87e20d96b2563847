import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.oracle import INTEGERS, SPECIAL, agree, few, make_step, normal, seeds, values, with_gradients


def divisions(x, y):
    return torch.fmod(x, y), x % y, x // y, x.div(y, rounding_mode="floor"), x.div(y, rounding_mode="trunc")


def pairs(count=20_000):
    """Every two special numbers, then numbers of any size, then near multiples."""
    rng = np.random.default_rng(0)
    special = np.array([*itertools.product(SPECIAL, repeat=2)]).T
    anywhere = np.ldexp(rng.uniform(1, 1.999, (2, count)), rng.integers(-100, 127, (2, count)))
    divisor = rng.normal(size=count).astype("f")
    multiples = [divisor * rng.integers(1, 2 ** rng.integers(1, 31, count)), divisor]
    return np.concatenate([special, anywhere * rng.choice([-1, 1], (2, count)), multiples], 1).astype("f")


def natively(function, *arrays):
    step = make_step(function)
    found = step(*arrays)
    assert not step.outcome.program.aten_calls
    return found


def test_remainders_are_exact_however_large_the_quotient():
    """Against NumPy: PyTorch's vector kernel gives NaN where the quotient overflows."""
    x, y = pairs()
    with np.errstate(all="ignore"):
        expected = np.fmod(x, y), np.remainder(x, y), np.floor_divide(x, y), np.floor_divide(x, y), np.trunc(x / y)
    for ours, theirs in zip(natively(divisions, x, y), expected):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("divisor", [math.tau, -0.1, 2, 1e-20, 3e38, math.inf, 0.0])
def test_remainders_by_a_constant_are_exact(divisor):
    x = pairs(2000)[0]
    with np.errstate(all="ignore"):
        expected = np.remainder(x, np.float32(divisor))
    np.testing.assert_array_equal(natively(lambda x: x % divisor, x), expected)


@few
@given(st.sampled_from(INTEGERS), st.integers(1, 127), seeds)
def test_integers_divide_by_a_constant(dtype, divisor, seed):
    agree(lambda x: divisions(x, divisor), lambda rng: [values(rng, (37,), dtype, special=True)], seed=seed)


def test_an_integer_division_by_zero_raises():
    step = make_step(lambda x, y: x % y)
    assert step(np.array([-7]), np.array([3])).tolist() == [2]
    with pytest.raises(RuntimeError, match="ZeroDivision"):
        step(np.array([-7]), np.array([0]))


@pytest.mark.parametrize("ours, theirs", [(torch.atan2, np.arctan2), (torch.hypot, np.hypot)])
def test_angles_and_lengths_are_rounded_well(ours, theirs):
    x, y = pairs()
    with np.errstate(all="ignore"):
        expected = theirs(x.astype("d"), y.astype("d")).astype("f")
    found = natively(ours, x, y)
    np.testing.assert_allclose(found, expected, rtol=1.2e-7, atol=2e-38)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


def test_gradients_match():
    def total(x, y):
        inside = x.tanh() * 0.9
        return x.atan2(y) + x.hypot(y) + x.atan() + inside.tan() + inside.asin() * inside.acos() + x % (y * y + 1)

    agree(with_gradients(total), normal((21,), (21,)), grad=True, tolerance=5)
