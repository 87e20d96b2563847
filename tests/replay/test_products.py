import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.replay.oracle import FLOATS, Operand, agree, agree_on_views, normal, operands, seeds, with_gradients

sizes = st.sampled_from([8, 17, 1, 2, 3, 4, 5, 7, 16, 24, 33, 64, 70])
EPILOGUES = [
    lambda y: y,
    torch.relu,
    lambda y: (y / 20).tanh() * y,
    lambda y: y.t().contiguous() + 1,
    lambda y: y.double().sum(0).to(y.dtype),
]


@given(st.data(), sizes, sizes, sizes, st.sampled_from(FLOATS), st.sampled_from(EPILOGUES), seeds)
def test_products_and_their_gradients_match_in_any_layout(data, rows, depth, columns, dtype, epilogue, seed):
    views = [data.draw(operands(shape, [dtype])) for shape in ((rows, depth), (depth, columns))]
    views.append(data.draw(operands((rows, columns), [dtype], broadcast=True)))
    beta, alpha = data.draw(st.sampled_from([(1, 1), (0, 1), (0.5, -2)]))

    def layer(left, right, bias):
        return epilogue(torch.addmm(bias, left, right, beta=beta, alpha=alpha))

    if epilogue is torch.relu:  # rounding may put a result on either side of the corner
        agree_on_views(layer, views, seed, tolerance=20)
    else:
        agree_on_views(layer, views, seed, grad=True, tolerance=200)


@given(
    st.data(),
    st.sampled_from(
        [
            ((9,), (9,)),
            ((20, 9), (9,)),
            ((9,), (9, 20)),
            ((3, 5, 9), (3, 9, 4)),
            ((3, 5, 9), (9, 4)),
            ((2, 5, 1), (2, 1, 4)),
        ]
    ),
    seeds,
)
def test_vector_and_batched_products_match(data, pair, seed):
    agree_on_views(torch.matmul, [data.draw(operands(shape)) for shape in pair], seed, grad=True, tolerance=10)


@pytest.mark.parametrize("rows, depth, columns", [(0, 4, 5), (4, 0, 5), (4, 5, 0)])
def test_empty_products_match(rows, depth, columns):
    agree(torch.addmm, normal((columns,), (rows, depth), (depth, columns)), native=False)


def test_huge_products_go_to_the_library(monkeypatch, tmp_path):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("canter.replay.lower.products.LARGEST_PRODUCT", 1 << 23)
    function = with_gradients(lambda x, w, b: (torch.addmm(b, x, w) / 100).tanh())
    program = agree(function, normal((256, 200), (200, 256), (256,)), native=False, grad=True, tolerance=10)
    assert program.aten_calls == {"aten.addmm": 1, "aten.mm": 2}


def test_an_activation_is_part_of_its_product():
    assert agree(lambda x, w, b: torch.addmm(b, x, w).tanh(), normal((16, 9), (9, 32), (32,))).kernel_count == 1


def test_nan_stays_in_its_own_row_and_column():
    def arrays(rng):
        x, w = normal((9, 6), (11, 6))(rng)
        x[rng.integers(9), 2], w[rng.integers(11), 3] = np.nan, np.inf
        return x, w

    agree(lambda x, w: x @ w.t(), arrays)


def test_a_product_may_accumulate_in_place():
    agree(lambda y, x: y.clone().addmm_(x, x), normal((9, 9), (9, 9)))


few_or_many = st.sampled_from([1, 2, 3, 5, 7, 13]), st.sampled_from([4, 9, 16, 37, 64])


@given(st.data(), *few_or_many, st.sampled_from([16, 17, 47, 64, 300]), st.sampled_from(FLOATS), st.booleans(), seeds)
def test_thin_layers_match(data, few, many, depth, dtype, swap, seed):
    views = [Operand((count, depth), dtype, (depth + data.draw(st.integers(0, 3)), 1), 0) for count in (few, many)]
    agree_on_views(lambda x, w: (x @ w.t() / depth).tanh(), views[:: -1 if swap else 1], seed, tolerance=5)


@pytest.mark.parametrize("position", [0, 20, 35])
def test_infinity_is_counted_once_where_the_last_vector_overlaps(position):
    def arrays(rng):
        x, w = normal((3, 37), (11, 37))(rng)
        x[rng.integers(3), position], w[rng.integers(11), 36 - position] = np.inf, -np.inf
        return x, w

    agree(lambda x, w: x @ w.t(), arrays, tolerance=5)
