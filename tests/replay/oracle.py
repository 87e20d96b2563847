"""Runs a function as a program and in eager PyTorch, and compares; with strategies for its operands."""

import contextlib
import math
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import settings
from hypothesis import strategies as st

from canter import replay
from canter.replay.tree import leaves_of

FLOATS = ["float32", "float64"]
INTEGERS = ["uint8", "int8", "int16", "int32", "int64"]
DTYPES = [*FLOATS, *INTEGERS, "bool"]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 3.0, -3.0, 1e30, -1e30, 1e-12, 50.0, -50.0]

few = settings(max_examples=max(settings.default.max_examples // 6, 1))
"""For a test that is repeated for each of many operators."""
seeds = st.integers(0, 2**32 - 1)


def shapes(min_dims=0, max_dims=3, sizes=(3, 8, 1, 2, 5, 17, 33, 4, 0)):
    return st.lists(st.sampled_from(sizes), min_size=min_dims, max_size=max_dims).map(tuple)


def values(rng, shape, dtype="float32", special=False):
    if dtype == "bool":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype in INTEGERS:
        limits = np.iinfo(dtype)
        small = rng.integers(max(limits.min, -4), 5, shape)
        return np.where(special & (rng.random(shape) < 0.2), rng.choice([limits.min, limits.max], shape), small).astype(
            dtype
        )
    return np.where(
        special & (rng.random(shape) < 0.25), rng.choice(SPECIAL, shape), 2 * rng.normal(size=shape)
    ).astype(dtype)


class Operand(NamedTuple):
    """A strided view of a flat array."""

    shape: tuple
    dtype: str
    strides: tuple
    offset: int

    def array(self, rng, special=False):
        last = sum(max(count - 1, 0) * stride for count, stride in zip(self.shape, self.strides))
        return values(rng, (self.offset + last + 1,), self.dtype, special)

    def view(self, flat):
        return flat.as_strided(self.shape, self.strides, self.offset)


@st.composite
def operands(draw, shape, dtypes=("float32",), expand=True, broadcast=False):
    """Contiguous, transposed, sliced, offset or expanded."""
    if broadcast:
        shape = tuple(draw(st.sampled_from([n, n, 1])) for n in shape[draw(st.integers(0, len(shape))) :])
    strides, span = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in draw(st.permutations(range(len(shape))[::-1])):
        if not (expand and draw(st.integers(0, 7)) == 7):
            strides[dim] = span
            span *= max(shape[dim], 1) + draw(st.sampled_from([0, 0, 0, 3]))
    return Operand(tuple(shape), draw(st.sampled_from(dtypes)), tuple(strides), draw(st.sampled_from([0, 0, 5])))


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def make_step(function, backend="replay", **options):
    return replay.Runtime(backend).step("test", function, **options)


def assert_same(found, expected, tolerance=1.0):
    found, expected = leaves_of(found), leaves_of(expected)
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected):
        if ours is None or theirs is None:
            assert ours is theirs
            continue
        error = tolerance * {"float64": 1e-11, "float32": 2e-5, "float16": 1e-3}.get(theirs.dtype.name, 0)
        torch.testing.assert_close(torch.tensor(ours), torch.tensor(theirs), rtol=error, atol=error, equal_nan=True)


def agree(function, make_arrays, *, seed=0, native=True, grad=False, tolerance=1.0):
    """Compares on three sets of data, all through one recording. Returns the program."""
    rng = np.random.default_rng(seed)
    ours, theirs = make_step(function, grad=grad), make_step(function, "eager", grad=grad)
    for _ in range(3):
        arrays = make_arrays(rng)
        assert_same(ours(*arrays), theirs(*arrays), tolerance)
    assert ours.recordings == 1
    if native:
        assert not ours.outcome.program.aten_calls, ours.outcome.describe()
    return ours.outcome.program


def normal(*shapes, dtype="float32"):
    return lambda rng: [values(rng, shape, dtype) for shape in shapes]


@replay.trusted
def gradients_of(parameters):
    """Only trusted code may read `.grad` in a step."""
    return [parameter.grad for parameter in parameters]


def with_gradients(function):
    """Also returns the gradient, for each floating-point argument, of a weighted sum of the first result."""

    def both(*tensors):
        tensors = [tensor.detach().requires_grad_(tensor.is_floating_point()) for tensor in tensors]
        results = leaves_of(function(*tensors))
        weights = torch.arange(results[0].numel()).reshape(results[0].shape) * (1 / max(results[0].numel(), 1)) + 0.5
        wanted = [tensor for tensor in tensors if tensor.requires_grad]
        return results, torch.autograd.grad(results[0], wanted, weights.to(results[0].dtype), allow_unused=True)

    return both


def agree_on_views(function, views, seed, *, special=False, grad=False, **options):
    inner = with_gradients(function) if grad else function

    def viewed(*flats):
        return inner(*[view.view(flat) for view, flat in zip(views, flats)])

    return agree(viewed, lambda rng: [view.array(rng, special) for view in views], seed=seed, grad=grad, **options)


def eager_accepts(function, views):
    """Whether PyTorch defines the operator for these shapes and dtypes."""
    try:
        function(*[view.view(torch.tensor(view.array(np.random.default_rng(0)))) for view in views])
    except (RuntimeError, IndexError, TypeError):
        return False
    return True
