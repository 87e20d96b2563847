"""Fusion, dead code and memory reuse: that they change no result, and that they happen."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import replay
from canter.replay.graph import Access, Buffer, merged_walk
from tests.replay.oracle import agree, assert_same, make_step, normal, seeds

VIEWS = [
    lambda x: x,
    lambda x: x,
    lambda x: x.t(),
    lambda x: x.view(-1).view(x.shape) if x.is_contiguous() else x,
    lambda x: x[1:2].expand(x.shape),
    lambda x: x[:, -1:].expand(x.shape),
]
PARTS = [
    lambda x: x,
    lambda x: x.t(),
    lambda x: x[0],
    lambda x: x[:, 1],
    lambda x: x[1:],
    lambda x: x[::2, :-1],
    lambda x: x.diagonal(),
]
FRESH = [
    lambda x, y: x + y,
    lambda x, y: (x * y).tanh(),
    lambda x, y: x.maximum(y) - 0.5,
    lambda x, y: x.clone(),
    lambda x, y: torch.full_like(x, 0.25),
    lambda x, y: x - y.mean(),
    lambda x, y: x - y.mean(0),
    lambda x, y: x + y.amax(1, keepdim=True),
    lambda x, y: x.softmax(1) + y.log_softmax(0) / 9,
    lambda x, y: x @ y / 40,
    lambda x, y: torch.cat([x[1:], y[:1]]),
    lambda x, y: torch.cat([x[:, :1], y[:, 1:]], 1),
    lambda x, y: (x.reshape(2, -1) * y.reshape(2, -1).mean(1, keepdim=True)).reshape(x.shape),
    lambda x, y: (x.reshape(-1, 2).t() + y.reshape(2, -1)).reshape(x.shape),
    lambda x, y: x[len(x) - 1 - torch.arange(len(x))] + y,
    lambda x, y: x.cumsum(0) / 9,
    lambda x, y: torch.cat([torch.mul(*(x + y).chunk(2, 1)).tanh(), torch.Tensor.sub_(*y.clone().chunk(2, 1))], 1),
]
WRITES = [
    lambda x, y: x.add_(y),
    lambda x, y: x.copy_(y),
    lambda x, y: x.mul_(0.5),
    lambda x, y: x.fill_(0.75),
    lambda x, y: x.tanh_(),
    lambda x, y: x.sub_(y.mean()),
    lambda x, y: x.asinh_(),
]
picks = st.integers(0, 10**4)
instructions = st.lists(st.tuples(st.booleans(), picks, picks, picks, picks, picks), min_size=4, max_size=20)


def pick(options, number):
    return options[number % len(options)]


def interpret(program, tensors):
    tensors = list(tensors)
    for in_place, code, first, second, first_view, second_view in program:
        x, y = pick(tensors, -1 - first % 5), pick(VIEWS, second_view)(pick(tensors, second))
        if in_place:
            part = pick(PARTS, first_view)
            pick(WRITES, code)(part(x), part(y.clone() if pick(tensors, second) is x else y))
        else:
            tensors.append(pick(FRESH, code)(pick(VIEWS, first_view)(x), y))
    return tensors


@settings(max_examples=3 * settings.default.max_examples)
@given(
    instructions,
    instructions,
    st.sampled_from([2, 4, 6, 10, 16]),
    st.lists(picks, min_size=1, max_size=3),
    st.booleans(),
    seeds,
)
def test_random_programs_match(program, repeated, size, results, with_scan, seed):
    assert_program_matches(program, repeated, size, results, with_scan, seed)


def assert_program_matches(program, repeated, size, results, with_scan, seed):
    arrays = normal((size, size), (size, size), dtype="float64")

    def run(backend):
        rng = np.random.default_rng(seed)
        weights = [torch.tensor(array) for array in arrays(rng)]

        def function(x, y):
            tensors = interpret(program, [x, *weights, y])
            if with_scan:

                def body(carry, row):
                    inner = interpret(repeated, [*tensors[-3:], carry + row])
                    return inner[-1].tanh(), inner[-2].sum(0)

                tensors = [*tensors, *replay.scan(body, tensors[-1].clone(), tensors[0][:3].clone())]
            return [pick(tensors, -1 - number % 6) for number in results]

        step = make_step(function, backend)
        return [step(*arrays(rng)) for _ in range(2)], [weight.numpy() for weight in weights]

    assert_same(run("replay"), run("eager"), tolerance=1e4)


@given(st.integers(2, 5), st.integers(1, 9), st.integers(1, 12), st.integers(0, 30), st.integers(0, 30))
def test_accesses_called_disjoint_share_no_element(rows, columns, period, first, second):
    one, other = (
        Access(Buffer(0), torch.float32, start, merged_walk([(rows, period), (columns, 1)]))
        for start in (first, second)
    )
    elements = [{start + r * period + c for r in range(rows) for c in range(columns)} for start in (first, second)]
    assert one.overlaps(other) or elements[0].isdisjoint(elements[1])


def test_a_chain_becomes_one_kernel_with_no_temporaries():
    program = agree(lambda x, y: ((x * y + 1).tanh() - x).square().sum(), normal((9000,), (9000,)), tolerance=5)
    assert program.kernel_count <= 2
    assert program.nbytes < 2 * 9000 * 4 + 1000  # no more than the two inputs


def test_unread_results_cost_nothing():
    program = agree(lambda x: [x.cumsum(0), (x @ x).exp(), x + 1][-1], normal((9, 9)))
    assert program.kernel_count == 1


def test_an_unread_lookup_is_still_checked():
    step = make_step(lambda x, index: [x[index], x + 1][-1])
    step(np.zeros(3), np.array([0]))
    with pytest.raises(IndexError):
        step(np.zeros(3), np.array([3]))


def test_storages_that_share_memory_are_not_taken_for_separate():
    memory = np.arange(40.0)
    later, earlier = torch.from_numpy(memory[1:]), torch.from_numpy(memory[:-1])
    assert make_step(lambda: later - earlier)().tolist() == [1] * 39
    with pytest.raises(replay.ReplayError, match="memory another shares"):
        make_step(lambda: later.copy_(earlier * 2))()
    assert memory.tolist() == list(range(40))


def test_memory_is_reused():
    def deep(x):
        for _ in range(20):
            x = (x @ x / 64).tanh() + 0.1
        return x

    assert agree(deep, normal((64, 64))).nbytes < 5 * 64 * 64 * 4


def test_uninitialised_memory_lasts_from_one_iteration_to_the_next():
    def function(xs):
        history = torch.empty(6, 9)

        def body(carry, item):
            position, x = item
            history.index_copy_(0, position[None], (x.cumsum(0) * 2)[None])
            earlier = history.index_select(0, position[None].clamp(max=0))
            return carry + earlier[0].cumsum(0).cumsum(0) + x.expand(6, 9).cumsum(0).cumsum(1)[-1], None

        return replay.scan(body, torch.zeros(9), (torch.arange(6), xs))[0]

    agree(function, normal((6, 9)), native=False, tolerance=10)
