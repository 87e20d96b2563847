import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional as F

from tests.replay.oracle import (
    DTYPES,
    Operand,
    agree,
    agree_on_views,
    make_step,
    normal,
    operands,
    seeds,
    shapes,
    with_gradients,
)

filled = shapes(1, sizes=(3, 8, 1, 17))
LOOKUPS = {
    "index": lambda x, i: x[i],
    "index columns": lambda x, i: x[:, i],
    "index both": lambda x, i: x[i, i],
    "index_select": lambda x, i: x.index_select(0, i),
    "index_select columns": lambda x, i: x.index_select(1, i),
    "embedding": lambda x, i: F.embedding(i, x),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x[:, :1]),
    "index_copy": lambda x, i: x.clone().index_copy_(0, i[-1:], x[:1]),
    "index_copy columns": lambda x, i: x.clone().index_copy_(1, i, x),
    "one_hot": lambda x, i: F.one_hot(i, 9),
}


@given(st.data(), filled, shapes(max_dims=2), st.sampled_from(["int32", "int64"]), seeds)
def test_indexing_matches_in_any_layout(data, shape, index_shape, index_dtype, seed):
    x, index = data.draw(operands(shape, DTYPES)), data.draw(operands(index_shape, [index_dtype]))
    dim = data.draw(st.integers(0, len(shape) - 1))

    def take(flat, positions):
        source, positions = x.view(flat), index.view(positions)
        return source[(slice(None),) * dim + (positions[None],)], source.index_select(
            dim, positions.flatten().clamp(min=0)
        )

    agree(take, lambda rng: [x.array(rng, True), index.array(rng) % (2 * shape[dim]) - shape[dim]], seed=seed)


@given(st.data(), filled, st.sampled_from([1, 1, 4, 9]), seeds)
def test_gathering_and_its_gradient_match(data, shape, count, seed):
    dim = data.draw(st.integers(0, len(shape) - 1))
    x, index = data.draw(operands(shape)), data.draw(operands((*shape[:dim], count, *shape[dim + 1 :]), ["int64"]))
    gather = with_gradients(lambda x, index: x.gather(dim, index))
    agree(
        lambda a, b: gather(x.view(a), index.view(b)),
        lambda rng: [x.array(rng), index.array(rng) % shape[dim]],
        seed=seed,
        grad=True,
        native=count == 1,
    )


@given(st.data(), filled, st.sampled_from([2, 5, 8, 37]), seeds)
def test_copying_to_repeated_indices_keeps_the_last(data, shape, count, seed):
    dim = data.draw(st.integers(0, len(shape) - 1))
    x = data.draw(operands(shape, DTYPES, expand=False))
    source = data.draw(operands((*shape[:dim], count, *shape[dim + 1 :]), [x.dtype]))
    index = data.draw(operands((count,), ["int64"], expand=False))

    def copy(a, b, c):
        target = a.clone()
        x.view(target).index_copy_(dim, index.view(b), source.view(c))
        return target

    agree(copy, lambda rng: [x.array(rng), index.array(rng) % shape[dim], source.array(rng)], seed=seed)


@given(st.data(), shapes(1), seeds)
def test_joining_promotes_dtypes(data, shape, seed):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    views = [data.draw(operands(shape, DTYPES)) for _ in range(2)]
    agree_on_views(lambda x, y: (torch.cat([x, y, x.narrow(dim, 0, 0)], dim), torch.stack([y, x], dim)), views, seed)


@given(st.data(), filled, st.integers(-20, 20), st.none() | st.integers(-20, 20), st.integers(1, 3), seeds)
def test_gradients_of_slices_match(data, shape, start, stop, step, seed):
    def cut(x):
        return torch.cat([x[..., start:stop:step].flatten(), x[-1].flatten(), x.chunk(2)[0].flatten()])

    agree_on_views(cut, [data.draw(operands(shape))], seed, grad=True)


def test_rows_of_one_tensor_are_copied_natively():
    def shift(x):
        x = x.clone()
        x[0] = x[2]
        return x

    agree(shift, normal((3, 9)))


@pytest.mark.parametrize("name", LOOKUPS)
@pytest.mark.parametrize("bad", [9, -10, 2**40])
def test_a_bad_index_raises_as_in_pytorch_and_stops_later_writes(name, bad):
    before, after, lookup = torch.zeros(9), torch.zeros(9), LOOKUPS[name]

    def function(x, index):
        before.add_(1)
        found = lookup(x, index)
        after.add_(1)
        return found

    x, step = np.eye(9, dtype="f"), make_step(function)
    np.testing.assert_array_equal(step(x, np.arange(9)), lookup(torch.tensor(x), torch.arange(9)))
    index = np.array([*range(8), bad])
    with pytest.raises((IndexError, RuntimeError)) as eager:
        lookup(torch.tensor(x), torch.tensor(index))
    with pytest.raises(eager.type):
        step(x, index)
    assert (before.tolist(), after.tolist()) == ([2] * 9, [1] * 9)
    step(x, np.arange(9))
    assert after.tolist() == [2] * 9 and step.recordings == 1


def test_a_bad_index_writes_nothing():
    memory = torch.zeros(5, 4)
    step = make_step(lambda index, row: memory[1:4].index_copy_(0, index, row))
    step(np.array([0]), np.zeros((1, 4), "f"))
    for bad in (3, -1):
        with pytest.raises(IndexError):
            step(np.array([bad]), np.ones((1, 4), "f"))
    assert not memory.any()


@given(
    shapes(1, sizes=(3, 8, 2, 50)), st.data(), st.booleans(), st.sampled_from(["float32", "float64", "int64"]), seeds
)
def test_sorting_is_stable_with_ties_and_nan(shape, data, descending, dtype, seed):
    dim = data.draw(st.integers(-len(shape), len(shape) - 1))
    pool = np.array([-2, 0, 1, 1, 7, *([] if dtype == "int64" else [np.nan, np.inf, -0.0, -np.inf])], dtype)

    def both(x):
        return [*x.sort(dim=dim, descending=descending, stable=True), x.sort(dim, descending).values]

    agree(both, lambda rng: [rng.choice(pool, shape)], seed=seed, native=shape[dim] > 1)


@given(st.integers(2, 8), st.sampled_from([8, 16, 40, 64]), st.sampled_from(DTYPES), st.data(), seeds)
def test_a_column_of_short_rows_matches(width, rows, dtype, data, seed):
    """The column ends where the memory does, which a fenced machine checks."""
    first = data.draw(st.integers(0, width - 1))
    view = Operand((rows,), dtype, (width,), first)
    agree_on_views(lambda column: (column.double().exp(), column.clone()), [view], seed, special=True)
