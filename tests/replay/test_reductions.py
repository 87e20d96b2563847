import math

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.replay.oracle import (
    DTYPES,
    FLOATS,
    agree,
    agree_on_views,
    eager_accepts,
    few,
    make_step,
    normal,
    operands,
    seeds,
    shapes,
    with_gradients,
)

SEVERAL_DIMS = {name: getattr(torch, name) for name in ("sum", "mean", "amax", "amin", "var", "std", "logsumexp")}
SEVERAL_DIMS |= {
    f"norm {p}": lambda x, dim, keepdim, p=p: torch.linalg.vector_norm(x, p, dim, keepdim) for p in (1, 2, math.inf)
}
SEVERAL_DIMS["biased var"] = lambda x, dim, keepdim: x.var(dim, correction=0, keepdim=keepdim)
ONE_DIM = {name: getattr(torch, name) for name in ("max", "min", "argmax", "argmin", "all", "any")}
ONE_DIM |= {
    "softmax": lambda x, dim, keepdim: x.softmax(dim),
    "log_softmax": lambda x, dim, keepdim: x.log_softmax(dim),
}
LOSSES = {
    "mse": F.mse_loss,
    "l1": F.l1_loss,
    "huber": lambda x, y, reduction: F.huber_loss(x, y, reduction, 0.7),
    "smooth_l1": lambda x, y, reduction: F.smooth_l1_loss(x, y, reduction=reduction, beta=1.5),
    "logits": F.binary_cross_entropy_with_logits,
}


def reducing(data, name, shape):
    dim = st.integers(-max(len(shape), 1), max(len(shape) - 1, 0))
    dims = data.draw(dim if name in ONE_DIM else st.lists(dim, min_size=1, unique_by=lambda d: d % max(len(shape), 1)))
    function, keepdim = (SEVERAL_DIMS | ONE_DIM)[name], data.draw(st.booleans())

    def reduce(x):
        result = function(x, dim=dims, keepdim=keepdim)
        return tuple(result) if isinstance(result, tuple) else result

    return reduce


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", SEVERAL_DIMS | ONE_DIM)
@few
@given(st.data(), shapes(), seeds, st.booleans())
def test_reductions_match_with_ties_and_special_values(name, data, shape, seed, special):
    function, views = reducing(data, name, shape), [data.draw(operands(shape, DTYPES + 4 * FLOATS))]
    assume(eager_accepts(function, views))
    assume(not special or name not in ("sum", "mean"))  # 1e30 - 1e30 + 1 depends on the order
    agree_on_views(function, views, seed, special=special, native=bool(shape) and all(shape), tolerance=20)


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize("name", [*SEVERAL_DIMS, "max", "min", "softmax", "log_softmax"])
@few
@given(st.data(), shapes(1, sizes=(3, 8, 1, 17)), seeds)
def test_gradients_of_reductions_match(name, data, shape, seed):
    views = [data.draw(operands(shape, ["float64"]))]
    agree_on_views(reducing(data, name, shape), views, seed, grad=True, native=name != "norm inf", tolerance=100)


def test_whole_reductions_propagate_nan_and_infinity():
    def reduce(x):
        return [[r.sum(), r.mean(), r.max(), r.min(), r.argmax(), r.logsumexp(0), r.softmax(0), r.std()] for r in x]

    rows = np.ones((4, 19), "f")
    rows[0, 5], rows[1, 5], rows[2, 5], rows[3] = np.nan, np.inf, -np.inf, -np.inf
    agree(reduce, lambda rng: [rng.permuted(rows, axis=1)])


@pytest.mark.parametrize("length", [4096, 60_000])
def test_long_sums_stay_accurate(length):
    found = make_step(lambda x: x.sum(0))(np.full((length, 8), 0.1, "f"))
    np.testing.assert_allclose(found, length / 10, rtol=5e-5)


@pytest.mark.parametrize("dtype", FLOATS)
def test_equal_numbers_have_no_spread(dtype):
    assert not make_step(lambda x: x.std(1))(np.linspace(0.1, 9, 20, dtype=dtype)[:, None].repeat(17, 1)).any()


def test_a_large_mean_does_not_swamp_the_spread():
    agree(torch.std, lambda rng: [(1e4 + rng.normal(size=300) / 10).astype("f")])


@pytest.mark.parametrize("name", LOSSES)
@few
@given(st.data(), shapes(), seeds, st.sampled_from(["mean", "sum", "none"]))
def test_losses_and_their_gradients_match(name, data, shape, seed, reduction):
    views = [data.draw(operands(shape)) for _ in range(2)]
    agree_on_views(
        lambda x, y: LOSSES[name](x, y, reduction=reduction), views, seed, grad=True, native=all(shape), tolerance=20
    )


@given(st.data(), shapes(2, 4, sizes=(3, 8, 1, 17)), st.integers(1, 2), st.integers(0, 2), seeds)
def test_layer_norm_and_its_gradients_match(data, shape, rank, affine, seed):
    views = [data.draw(operands(shape[-rank:] if part else shape, ["float64"])) for part in range(1 + affine)]
    agree_on_views(
        lambda x, *rest: F.layer_norm(x, shape[-rank:], *rest),
        views,
        seed,
        grad=True,
        native=len(shape) > rank,
        tolerance=1e4,
    )


def test_a_norm_has_no_slope_at_zero():
    agree(with_gradients(torch.linalg.vector_norm), lambda rng: [0 * normal((5,))(rng)[0]], grad=True)
