import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from canter import replay
from tests.replay.oracle import agree, assert_same, few, gradients_of, make_step, normal, shapes, with_gradients


def discounted(rewards, reverse=True):
    return replay.scan(
        lambda total, reward: (reward + 0.5 * total,) * 2, torch.zeros_like(rewards[0]), rewards, reverse=reverse
    )


def test_a_scan_gives_the_sums_worked_out_by_hand():
    last, sums = make_step(discounted)(np.array([1.0, 2.0, 4.0]))
    assert (last, sums.tolist()) == (3, [3, 4, 4])


@few
@given(st.integers(1, 9), shapes(max_dims=2), st.booleans())
def test_scans_and_their_gradients_match(length, shape, reverse):
    agree(with_gradients(lambda x: discounted(x, reverse)[::-1]), normal((length, *shape)), grad=True)


def test_carries_may_change_places():
    def function(a, b, xs):
        return replay.scan(lambda c, x: ((c[1], c[0], c[2].t() + x), c[0]), (a, b, a), xs)

    agree(function, normal((4, 4), (4, 4), (5, 4)))
    agree(
        with_gradients(lambda *args: sum(function(*args)[0]) + function(*args)[1]),
        normal((4, 4), (4, 4), (5, 4)),
        grad=True,
    )


def test_scans_nest():
    def function(xs):
        return replay.scan(lambda carry, x: discounted(x * carry.tanh()), xs[0, 0], xs)[::-1]

    agree(function, normal((3, 4, 5)))
    agree(with_gradients(function), normal((3, 4, 5)), grad=True)


def test_the_program_does_not_grow_with_the_length():
    short, long = (agree(with_gradients(discounted), normal((n, 8)), grad=True) for n in (4, 400))
    assert short.kernel_count == long.kernel_count


@pytest.mark.parametrize("cell_class", [nn.LSTMCell, nn.GRUCell])
def test_gradients_pass_through_a_recurrent_cell(cell_class):
    cell, unused = cell_class(5, 8), nn.Parameter(torch.ones(2))
    parameters = [*cell.parameters(), unused]

    def body(carry, item):
        count, state = carry
        x, keep = item
        state = cell(x, state)
        hidden = state[0] if isinstance(state, tuple) else state
        return (count + 1, state), (hidden * keep * torch.tensor(0.5), count)

    def function(xs, start):
        state = (start, start) if cell_class is nn.LSTMCell else start
        _, (ys, counts) = replay.scan(body, (torch.tensor(0), state), (xs, xs[..., :1] > 0), parameters=parameters * 2)
        replay.backward(ys.square().sum(), parameters)
        return counts, gradients_of(parameters)

    agree(function, normal((6, 3, 5), (3, 8)), grad=True)


def test_an_unused_result_adds_no_nan_to_the_gradient():
    def function(xs):
        return replay.scan(lambda total, x: (total + x, (0 * x).log()), xs[0], xs)[0]

    agree(with_gradients(function), normal((4, 3)), grad=True)


def reordered_keys(x, w):
    return replay.scan(lambda c, x: ({"b": c["b"] + x, "a": c["a"] * 2}, None), {"a": x[0], "b": x[1]}, x)[0]["a"]


def undeclared_parameter(x, w):
    total, _ = replay.scan(lambda c, x: (c * w + x, None), x[0], x)
    return torch.autograd.grad(total.sum() + w.sum(), [w])


def derived_parameter(x, w):
    twice = 2 * w
    total, _ = replay.scan(lambda c, x: (c * w + x * twice, None), x[0], x, parameters=[w, twice])
    return torch.autograd.grad(total.sum(), [w])


def rebound_variable(x, w):
    for scale in (2.0, 3.0):
        x = replay.scan(lambda c, x: (c * scale + x * w,) * 2, x[0], x, parameters=[w])[1]  # noqa: B023
    return torch.autograd.grad(x.sum(), [w])


def changed_tensor(x, w):
    shift = torch.zeros(3)
    total, _ = replay.scan(lambda c, x: ((c + shift + x * w).tanh(), None), x[0], x, parameters=[w])
    shift.add_(1)
    return torch.autograd.grad(total.sum(), [w])


def second_derivative(x, w):
    total, _ = replay.scan(lambda c, x: (c * w + x, None), x[0], x, parameters=[w])
    (slope,) = torch.autograd.grad(total.sum(), [w], create_graph=True)
    return torch.autograd.grad((slope * w).sum(), [w])


@pytest.mark.parametrize(
    "case",
    [reordered_keys, undeclared_parameter, derived_parameter, rebound_variable, changed_tensor, second_derivative],
)
def test_a_scan_that_a_program_would_get_wrong_runs_eagerly(case):
    def function(x, w):
        return case(x.requires_grad_(), w.requires_grad_()) if case is not reordered_keys else case(x, w)

    arrays, step = normal((4, 3), (3,))(np.random.default_rng(0)), make_step(function, "auto", grad=True)
    assert_same(step(*arrays), make_step(function, "eager", grad=True)(*arrays))
    assert "scan" in step.outcome


@pytest.mark.parametrize("first_limit", [0.0, 7.0, 100.0])
def test_stop_if_leaves_every_scan(first_limit):
    def run(backend):
        begun, finished = torch.zeros(()), torch.zeros(())

        def function(xs, limit):
            def inner(total, x):
                begun.add_(1)
                replay.stop_if(total + x > limit)
                finished.add_(1)
                return total + x, None

            total, _ = replay.scan(lambda total, row: replay.scan(inner, total, row), torch.zeros(()), xs)
            return total, begun, finished

        step = make_step(function, backend)
        return [step(np.ones((4, 3), "f"), np.array(limit)) for limit in (first_limit, 4.0, 100.0, 0.0)]

    assert_same(run("replay"), run("eager"))


def test_require_raises_its_own_error_between_the_writes_around_it():
    counts = torch.zeros(2, 19)

    def function(x):
        counts[0].add_(1)
        replay.require(x < 5, OverflowError, "too large")
        replay.require(x > -5, KeyError, "too small")
        counts[1].add_(1)

    step = make_step(function)
    step(np.zeros(19))
    for position in range(19):
        with pytest.raises(OverflowError if position % 2 else KeyError, match="too"):
            step(np.eye(19)[position] * (9 if position % 2 else -9))
    assert counts.tolist() == [[20] * 19, [1] * 19]


def test_noise_is_the_same_on_both_back_ends():
    def function(x):
        first = replay.draw("normal", (3, 2), like=x)
        _, inside = replay.scan(lambda c, row: (c, row + replay.draw("uniform", (2,), like=row)), None, x)
        replay.draw("normal", (4,), like=x)
        return first, inside, replay.draw("exponential", (), like=x)

    steps = [make_step(function, backend, noise=replay.Noise(1)) for backend in ("replay", "eager")]
    ours, theirs = ([step(np.zeros((4, 2))) for _ in range(3)] for step in steps)
    assert_same(ours, theirs, tolerance=0)
    assert ours[0][2] != ours[1][2]


def test_training_inside_a_scan_matches():
    def run(backend):
        torch.manual_seed(0)
        net = nn.Sequential(nn.Linear(5, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 2))
        parameters = list(net.parameters())

        def update(carry, batch):
            loss = net(batch).square().mean()
            replay.backward(loss, parameters)
            with torch.no_grad():
                for parameter, gradient in zip(parameters, gradients_of(parameters)):
                    parameter.sub_(gradient, alpha=0.1)
            return carry, loss.detach()

        step, rng = make_step(lambda xs: replay.scan(update, None, xs)[1], backend, grad=True), np.random.default_rng(0)
        losses = [step(*normal((4, 12, 5))(rng)) for _ in range(2)]
        return losses, [(p.detach().numpy(), p.grad.numpy()) for p in parameters]

    assert_same(run("replay"), run("eager"))
