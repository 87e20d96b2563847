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
    SPECIAL,
    agree,
    agree_on_views,
    assert_same,
    eager_accepts,
    few,
    make_step,
    normal,
    operands,
    seeds,
    shapes,
    with_gradients,
)

NAMES = "neg abs reciprocal rsqrt sign ceil floor round exp expm1 log log1p log2 log10 sqrt tanh atanh erf sigmoid relu"
ACTIVATIONS = "silu mish elu selu celu softplus leaky_relu hardtanh relu6 hardsigmoid hardswish logsigmoid softsign"
UNARY = {name: getattr(torch, name) for name in [*NAMES.split(), "nan_to_num", "square"]}
UNARY |= {name: getattr(F, name) for name in [*ACTIVATIONS.split(), "gelu", "hardshrink", "softshrink", "tanhshrink"]}
UNARY |= {f"pow {power}": lambda x, power=power: x**power for power in (0, 1, 2, 3, -1)}
UNARY |= {
    "gelu tanh": lambda x: F.gelu(x, approximate="tanh"),
    "celu 2": lambda x: F.celu(x, 2.0),
    "elu in place": lambda x: F.elu(x.clone(), 0.7, inplace=True),
    "leaky_relu in place": lambda x: F.leaky_relu(x.clone(), 0.2, inplace=True),
    "softplus steep": lambda x: F.softplus(x, 2.0, 3.0),
    "threshold": lambda x: F.threshold(x, 0.5, -2.0),
    "clamp": lambda x: x.clamp(-1, 2.5),
    "clamp crossed": lambda x: x.clamp(1, -1),
    "clamp one side": lambda x: x.clamp(max=1) + x.clamp_min(0.5),
    "scalars": lambda x: (2 - x) / 3 + 4 / x,
    "remainder": lambda x: x % 1,
    "nan_to_num given": lambda x: x.nan_to_num(1.0, 0.0, -2.0),
}
BINARY = {name: getattr(torch, name) for name in ("add", "sub", "mul", "div", "maximum", "minimum")}
BINARY |= {
    "alpha": lambda x, y: torch.add(x, y, alpha=2),
    "rsub": lambda x, y: torch.rsub(x, y, alpha=2),
    "addcmul": lambda x, y: torch.addcmul(x, x, y, value=2),
    "addcdiv": lambda x, y: torch.addcdiv(x, x, y, value=2),
    "clamp": lambda x, y: x.clamp(y, y + 1),
    "where": lambda x, y: torch.where(x > y, x, y),
    "masked_fill": lambda x, y: x.masked_fill(y > 0, 1),
}
LOGIC = "eq ne lt le gt ge bitwise_and bitwise_or bitwise_xor logical_and logical_or logical_xor"
IN_PLACE = "add_ sub_ mul_ div_ copy_ clamp_min_ clamp_max_ lt_ eq_ bitwise_and_ logical_or_"


@pytest.mark.parametrize("name", UNARY)
@few
@given(st.data(), shapes(), seeds)
def test_unary_operators_and_their_gradients_match(name, data, shape, seed):
    dtypes = ["float32"] if name == "hardsigmoid" else FLOATS  # PyTorch's slope is 1/6 rounded to float32
    agree_on_views(UNARY[name], [data.draw(operands(shape, dtypes))], seed, grad=True, native=name != "pow -1")


@pytest.mark.parametrize("name", UNARY)
@pytest.mark.parametrize("dtype", FLOATS)
def test_special_values_give_what_pytorch_gives(name, dtype):
    """PyTorch's vector and scalar kernels differ on some, so either answer will do."""
    function, x = with_gradients(UNARY[name]), np.array(SPECIAL * 4, dtype)
    (value,), (slope,) = make_step(function, grad=True)(x)
    answers = [function(torch.tensor(x)), function(torch.tensor(x).repeat_interleave(2)[::2])]
    for found, part in ((value, 0), (slope, 1)):
        first, second = (answer[part][0].detach().numpy() for answer in answers)
        matches = np.isclose(found, first, 2e-5, 2e-5, True) | np.isclose(found, second, 2e-5, 2e-5, True)
        assert matches.all(), (part, x[~matches], found[~matches], first[~matches], second[~matches])


@pytest.mark.parametrize("name", BINARY)
@few
@given(st.data(), shapes(), seeds, st.booleans())
def test_binary_operators_and_their_gradients_broadcast(name, data, shape, seed, special):
    views = [data.draw(operands(shape, ["float32"], broadcast=which)) for which in (False, True)]
    agree_on_views(BINARY[name], views, seed, grad=not special, special=special, tolerance=20, native=all(shape))


@pytest.mark.parametrize("name", [*BINARY, *LOGIC.split()])
@few
@given(st.data(), shapes(max_dims=2), seeds)
def test_dtypes_are_promoted(name, data, shape, seed):
    function = BINARY.get(name) or getattr(torch, name)
    views = [data.draw(operands(shape, DTYPES, broadcast=True)) for _ in range(2)]
    assume(eager_accepts(function, views))
    agree_on_views(function, views, seed, special=True, native=all(view.dtype != "bool" for view in views))


@given(
    st.data(),
    shapes(max_dims=2),
    seeds,
    st.sampled_from([*UNARY.values(), torch.isnan, torch.isinf, torch.bitwise_not, torch.logical_not]),
)
def test_unary_operators_take_any_dtype(data, shape, seed, function):
    views = [data.draw(operands(shape, DTYPES))]
    assume(eager_accepts(function, views))
    agree_on_views(function, views, seed, native=False)


@given(
    st.data(),
    st.sampled_from([*BINARY, *LOGIC.split()]),
    st.sampled_from([True, 2, -3, 300, 2**40, 0.1, -2.5, 1e300, math.nan]),
    seeds,
)
def test_python_numbers_are_promoted(data, name, number, seed):
    binary, views = BINARY.get(name) or getattr(torch, name), [data.draw(operands((9,), DTYPES))]
    assume(eager_accepts(lambda x: binary(x, number), views))
    agree_on_views(lambda x: binary(x, number), views, seed, special=True, native=False)


@pytest.mark.parametrize("name", IN_PLACE.split())
@few
@given(st.data(), shapes(), seeds)
def test_writes_in_place_touch_only_their_view(name, data, shape, seed):
    method = getattr(torch.Tensor, name)
    target, source = (
        data.draw(operands(shape, DTYPES, expand=False)),
        data.draw(operands(shape, DTYPES, broadcast=True)),
    )
    assume(eager_accepts(method, [target, source]))

    def write(flat, other):
        flat = flat.clone()
        method(target.view(flat), source.view(other))
        return flat

    agree(write, lambda rng: [target.array(rng), source.array(rng)], seed=seed, native=target.dtype != "bool")


def test_a_write_in_place_computes_in_the_wider_dtype():
    def narrow(single, double, byte, long):
        return single.clone().sub_(double), byte.clone().clamp_max_(long)

    found = make_step(narrow)(np.ones(3, "f"), np.full(3, 1 + 2.0**-40), np.full(3, 9, "uint8"), np.full(3, 256))
    assert found[0].tolist() == [-(2.0**-40)] * 3
    assert found[1].tolist() == [9] * 3


@pytest.mark.parametrize("source", DTYPES)
def test_casts_match(source):
    dtypes = [getattr(torch, name) for name in DTYPES]
    x = (np.arange(37) * 2.75 - (0 if source == "uint8" else 22)).astype(source)
    agree(lambda x: [x.to(dtype) for dtype in dtypes], lambda rng: [rng.permutation(x)])


def test_factories_match():
    def make(x):
        filled = [
            torch.zeros(3),
            torch.ones(2, 3),
            torch.full((2,), 2.5),
            torch.full_like(x, -0.0),
            x.new_full((2,), 7),
        ]
        ranges = [torch.arange(19), torch.arange(2, 40, 3), torch.arange(1, -1, -0.3), torch.arange(0)]
        return (
            filled,
            ranges,
            x.new_ones(()),
            x.clone().fill_(x[0]),
            x.clone().zero_(),
            torch.tensor([1.0, 2.0]).add_(x[:2]),
        )

    agree(make, normal((5,)))


def test_lerp_is_exact_at_both_ends():
    x, y = normal((9,), (9,))(np.random.default_rng(0))
    assert_same(make_step(lambda x, y: (x.lerp(y, 0.0), x.lerp(y, 1.0)))(x, y), (x, y), tolerance=0)
    agree(with_gradients(torch.lerp), normal((9,), (9,), (9,)), grad=True)


def test_zeros_keep_their_sign():
    def signs(x):
        return [1 / value for value in (-x, x * 0.0, x * -0.0, x.abs(), x.round(), x.ceil(), x.floor(), x.tanh())]

    agree(signs, lambda rng: [rng.permutation(np.array([0.0, -0.0, 0.3, -0.3], "f"))])


def test_prelu_and_sines_are_native():
    agree(with_gradients(F.prelu), normal((6, 5), (5,)), grad=True)
    agree(with_gradients(lambda x: x.sin() * (2 * x).cos()), normal((21,)), grad=True)


def test_distributions_are_native():
    def log_probs(logits, scale, actions):
        kinds = torch.distributions
        pairs = [
            (kinds.Normal(logits, scale.exp()), scale.detach()),
            (kinds.Bernoulli(logits=logits), (scale > 0).float()),
            (kinds.Categorical(logits=logits), actions),
            (kinds.Categorical(probs=logits.softmax(-1)), actions),
        ]
        return sum(kind.log_prob(value).sum() + kind.entropy().sum() for kind, value in pairs)

    agree(with_gradients(log_probs), lambda rng: [*normal((6, 4), (6, 4))(rng), rng.integers(0, 4, 6)], grad=True)
