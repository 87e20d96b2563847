"""Each elementary function, over every binade of both formats, against a more precise answer."""

import mpmath
import numpy as np
import pytest
import torch

from tests.replay.oracle import make_step

MOST_ULPS = dict(exp=1.5, expm1=2.5, log=3, log1p=4, log2=4, log10=4, tanh=3.5, atanh=5, erf=3, sigmoid=3)
MOST_ULPS |= dict(sqrt=0.51, floor=0, ceil=0, round=0, trunc=0)
ONLY_FLOAT32 = dict(sin=1, cos=1, tan=2.5, atan=0.6, asin=0.6, acos=0.6)
PRECISE = dict(log2=lambda x: mpmath.log(x, 2), sigmoid=lambda x: 1 / (1 + mpmath.exp(-x)), round=mpmath.nint)
PRECISE |= dict(trunc=int)


def arguments(dtype, count):
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.ldexp(rng.uniform(1, 1.999, count), rng.integers(limits.minexp + 2, limits.maxexp, count))
    near_one = 1 + rng.normal(size=count) * 10.0 ** rng.uniform(-7, 0, count)
    edge = np.log(limits.max)
    turns = rng.integers(1, 10**6, count) * np.pi / 2
    sizes = np.concatenate([anywhere, near_one, turns, *(rng.uniform(0, top, count) for top in (1, 7, 1.1 * edge))])
    return (sizes * rng.choice([-1, 1], len(sizes))).astype(dtype)


def assert_within_ulps(name, x, error_of):
    step = make_step(getattr(torch, name))
    found, rough = step(x), getattr(torch, name)(torch.tensor(x)).numpy()
    assert not step.outcome.program.aten_calls
    finite = np.isfinite(rough)
    np.testing.assert_array_equal(found[~finite], rough[~finite])
    tiny = 8 * np.finfo(x.dtype).tiny  # denormal results are flushed to zero
    normal = finite & (abs(rough) > tiny)
    assert (abs(found[finite & ~normal]) <= 2 * tiny).all()
    ulps = error_of(x[normal], found[normal]) / np.spacing(abs(rough[normal]))
    assert ulps.max() <= (MOST_ULPS | ONLY_FLOAT32)[name], x[normal][ulps.argmax()]


@pytest.mark.parametrize("name", MOST_ULPS | ONLY_FLOAT32)
def test_float32_is_accurate(name):
    function = getattr(torch, name)
    assert_within_ulps(
        name, arguments("float32", 50_000), lambda x, y: abs(function(torch.tensor(x).double()).numpy() - y)
    )


@pytest.mark.parametrize("name", MOST_ULPS)
def test_float64_is_accurate(name):
    function = PRECISE.get(name) or getattr(mpmath, name)
    saturates = name in ("expm1", "tanh", "erf", "sigmoid")

    def errors(xs, ys):
        xs = xs.clip(-1e4, 1e4) if saturates else xs
        with mpmath.workprec(100):
            return np.array([float(abs(function(mpmath.mpf(x)) - y)) for x, y in zip(xs.tolist(), ys.tolist())])

    assert_within_ulps(name, arguments("float64", 400), errors)
