"""Kernels that are cut into blocks and tasks. The limits are lowered, so that small operands meet every edge."""

import contextlib
import tempfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.replay import jit, pool
from tests.replay import test_machine, test_passes
from tests.replay.oracle import (
    DTYPES,
    FLOATS,
    agree,
    agree_on_views,
    few,
    make_step,
    normal,
    operands,
    seeds,
    shapes,
    with_gradients,
)
from tests.replay.test_products import EPILOGUES

TINY_LIMITS = {
    "emit.workload.HEAVY": 0,
    "emit.workload.CYCLES_PER_THREAD": 20,
    "emit.blocks.NEAR_BYTES": 200,
    "emit.blocks.DEEPEST": 24,
    "emit.blocks.ROWS_PER_PACKING": 12,
    "emit.loops.LONG_ROW": 9,
    "lower.products.NEAR_BYTES": 200,
    "lower.products.CROWDED_STRIDE": 8,
    "lower.products.SMALLEST_SPREAD": 8,
    "stages.SMALLEST_SPLIT": 8,
    "stages.FEWEST_TERMS": 2,
}
sizes = st.sampled_from([70, 37, 48, 5, 8, 17, 1, 3, 24, 101])
widths = st.sampled_from([(32, 16), (16, 32), (64, 32)])


def use_three_threads(patch):
    """Only in programs: on a busy machine, OpenMP's threads would make the eager side take seconds."""
    patch.setattr(pool, "usable_cores", lambda: 3)
    patch.setattr(torch, "get_num_threads", lambda: 3)


@contextlib.contextmanager
def cut_finely(width=None, **limits):
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as cache:
        patch.setenv("CANTER_CACHE_DIR", cache)  # the limits are no part of an entry's key
        use_three_threads(patch)
        for name, value in (TINY_LIMITS | limits).items():
            patch.setattr(f"canter.replay.{name}", value)
        if width:
            target = test_machine.with_width(*width)
            patch.setattr(jit, "host_target", lambda: target)
        yield


@settings(max_examples=2 * settings.default.max_examples)
@given(st.data(), sizes, sizes, sizes, st.sampled_from(FLOATS), st.sampled_from(EPILOGUES), widths, seeds)
def test_blocked_products_match_in_any_layout(data, rows, depth, columns, dtype, epilogue, width, seed):
    views = [data.draw(operands(shape, [dtype])) for shape in ((rows, depth), (depth, columns))]
    views.append(data.draw(operands((rows, columns), [dtype], broadcast=True)))
    limits = {"emit.workload.CYCLES_PER_THREAD": data.draw(st.sampled_from([20, 2000, 10**9]))}
    with cut_finely(width, **limits):
        agree_on_views(lambda x, w, b: epilogue(torch.addmm(b, x, w)), views, seed, tolerance=50)


@few
@given(st.sampled_from([2, 3, 7]), sizes, sizes, st.sampled_from(FLOATS), st.booleans(), widths, seeds)
def test_shared_thin_layers_match(thin, depth, long, dtype, swap, width, seed):
    pair = [(thin, depth), (long, depth)][:: -1 if swap else 1]
    with cut_finely(width):
        agree(lambda x, w: x @ w.t(), normal(*pair, dtype=dtype), seed=seed, tolerance=20)


REDUCERS = [
    lambda x, dims: (x + 1, x.sum(dims)),
    lambda x, dims: (x.amax(dims), x.amin(dims, keepdim=True)),
    lambda x, dims: (x.any(dims[0]), x.double().tanh().mean(dims)),
]


@given(st.data(), shapes(1, 3, (6, 32, 70, 9, 17, 2)), st.sampled_from(REDUCERS), seeds)
def test_shared_loops_and_staged_reductions_match(data, shape, reducer, seed):
    dims = sorted(data.draw(st.sets(st.integers(0, len(shape) - 1), min_size=1)))
    view = data.draw(operands(shape, DTYPES))
    with cut_finely():
        agree_on_views(lambda x: reducer(x, dims), [view], seed, tolerance=100)


@given(test_passes.instructions, test_passes.instructions, st.sampled_from([10, 16, 36]), st.booleans(), seeds)
def test_random_programs_match_when_shared(program, repeated, size, with_scan, seed):
    with cut_finely():
        test_passes.assert_program_matches(program, repeated, size, [0, 1], with_scan, seed)


def test_every_kind_of_kernel_can_be_shared():
    with cut_finely():
        program = agree(with_gradients(test_machine.everything), test_machine.arrays, grad=True, tolerance=20)
    assert program.most_threads > 1


@pytest.mark.parametrize(
    "rows, depth, columns",
    [(256, 256, 256), (100, 400, 300), (8, 3136, 130), (40, 2050, 70), (2500, 23, 90), (530, 512, 512), (1, 3136, 512)],
)
def test_wide_layers_and_their_gradients_match(monkeypatch, rows, depth, columns):
    layer = with_gradients(lambda x, w, b: (torch.nn.functional.linear(x, w, b) / depth).tanh())
    use_three_threads(monkeypatch)
    program = agree(layer, normal((rows, depth), (columns, depth), (columns,)), grad=True, tolerance=10)
    assert program.most_threads > 1


def test_nan_stays_in_its_own_row_and_column_of_a_block():
    def arrays(rng):
        x, w = normal((67, 50), (43, 50))(rng)
        x[rng.integers(67), 2], w[-1, 3] = np.nan, np.inf
        return x, w

    with cut_finely():
        agree(lambda x, w: x @ w.t(), arrays, tolerance=10)


def test_the_last_of_equal_indices_wins_whoever_computes_the_rows():
    def function(x, w, index):
        return torch.zeros(3, 48).index_copy_(0, index, x @ w)

    with cut_finely():
        arrays = normal((70, 24), (24, 48))
        agree(function, lambda rng: [*arrays(rng), rng.integers(0, 3, 70)], native=False, tolerance=10)


def test_a_very_deep_product_is_summed_in_stretches():
    ones = np.full((8, 400_000), 0.1, "f"), np.ones((400_000, 16), "f")
    np.testing.assert_allclose(make_step(torch.mm, borrow=True)(*ones), 40_000, rtol=3e-5)
