"""Convolutions are native, and the order that their images are stored in cannot be seen."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from canter import replay
from canter.replay import compiler
from canter.replay.emit.windows import WindowKernel
from canter.replay.graph import Buffer, View
from canter.replay.images.channels_last import _Order
from canter.replay.target import Target
from tests.replay.oracle import (
    FLOATS,
    agree,
    agree_on_views,
    assert_same,
    eager_accepts,
    few,
    gradients_of,
    make_step,
    normal,
    operands,
    seeds,
    with_gradients,
)


def pairs(*choices):
    return st.tuples(st.sampled_from(choices), st.sampled_from(choices))


@settings(max_examples=settings.default.max_examples // 2)
@given(st.data(), pairs(3, 1, 2, 4, 5), pairs(1, 2, 3, 4), pairs(0, 1, 2, 5), pairs(1, 2, 3), seeds)
def test_any_geometry_and_strides_match_with_gradients(data, size, stride, padding, dilation, seed):
    images, channels, filters = (data.draw(st.sampled_from(n)) for n in ([2, 1, 7, 12], [3, 1, 8, 17], [5, 2, 16, 35]))
    if max(stride) > 1:
        stride, dilation = data.draw(st.sampled_from([(stride, (1, 1))] * 3 + [((1, 1), dilation)]))
    shapes = [(images, channels, *data.draw(pairs(9, 1, 6, 14))), (filters, channels, *size), (filters,)]
    views = [data.draw(operands(shape, ["float64"])) for shape in shapes[: data.draw(st.sampled_from([3, 2]))]]

    def function(x, weight, bias=None):
        return F.conv2d(x, weight, bias, stride, padding, dilation).relu()

    assume(eager_accepts(function, views))
    agree_on_views(function, views, seed, grad=True, tolerance=100)


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_nan_reaches_only_the_windows_that_hold_it(dtype):
    def arrays(rng):
        x, weight = normal((2, 3, 11, 11), (9, 3, 3, 3), dtype=dtype)(rng)
        x[1, 2, 4, 10], x[0, 0, 0, 0] = np.nan, np.inf
        return x, weight

    agree(lambda x, weight: F.conv2d(x, weight, None, 2, 1).relu(), arrays)


@few
@given(st.data(), st.booleans(), st.booleans(), seeds)
def test_batch_norm_matches_with_its_gradients_and_running_statistics(data, training, affine, seed):
    shape = data.draw(st.sampled_from([(3, 5, 4, 2), (1, 9, 1, 3), (8, 2, 30, 20)]))
    views = [data.draw(operands(each, expand=False)) for each in [shape, *[shape[1:2]] * 2 * affine]]

    def function(x, weight=None, bias=None):
        mean, variance = x.new_full(shape[1:2], 0.3), x.new_full(shape[1:2], 1.7)
        return F.batch_norm(x, mean, variance, weight, bias, training, 0.2).tanh(), mean, variance

    agree_on_views(function, views, seed, grad=True, tolerance=50)


class Net(nn.Module):
    """Two convolutions with anything between them, flattened as users do."""

    def __init__(self, between, channels=6):
        super().__init__()
        self.first, self.between, self.second = nn.Conv2d(3, 6, 3, padding=1), between, nn.Conv2d(channels, 4, 2)

    def forward(self, x):
        x = self.second(self.between(self.first(x.float() / 255)))
        return x.tanh().view(len(x), -1)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def in_place(x):
    x = x.clone()
    x[:, 1:3, 2:] *= 2
    return x


BETWEEN = {
    "max pool": lambda: nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
    "average pools": lambda: nn.Sequential(nn.AvgPool2d(2, 1, 1), nn.AdaptiveAvgPool2d(5), nn.AdaptiveMaxPool2d(3)),
    "batch norm": lambda: Residual(nn.BatchNorm2d(6), nn.ELU(), nn.Conv2d(6, 6, 3, padding=1)),
    "padding": lambda: nn.Sequential(nn.ZeroPad2d((1, 0, 2, -1)), nn.ReflectionPad2d(1)),
    "upsampling": lambda: nn.Sequential(nn.Upsample(scale_factor=2), nn.Upsample(size=7, mode="bilinear")),
    "dropout": lambda: nn.Sequential(nn.Dropout(0.3), nn.Dropout2d(0.3)),
    "other norms": lambda: nn.Sequential(nn.GroupNorm(2, 6), nn.LayerNorm([6, 8, 10]), nn.InstanceNorm2d(6)),
    "library": lambda: nn.Sequential(nn.Conv2d(6, 6, 1, 2, groups=2), nn.ConvTranspose2d(6, 6, 3, 2)),
    "gate": lambda: lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "slices": lambda: lambda x: torch.cat([in_place(x)[:, 3:, 1:, ::2], x[:, :3, :-1, 1::2].square()], 1),
    "pixels as tokens": lambda: lambda x: x + (x.flatten(2).mT.tanh() @ x[0, :, 0, :6]).mT.reshape(x.shape),
    "reinterpreted": lambda: lambda x: x.view(-1, 6, 10, 8) + x.as_strided((1, 1, 10, 8), (0, 0, 7, 3), 5),
}


def train(make, backend, images=4):
    torch.manual_seed(0)
    net, rng = make(), np.random.default_rng(0)
    parameters = list(net.parameters())

    def function(x):
        y = net(x)
        replay.backward((y - 0.5).square().mean(), parameters)
        return y, gradients_of(parameters)

    step = make_step(function, backend, grad=True)
    results = [step(rng.integers(256, size=(images, 3, 8, 10), dtype=np.uint8)) for _ in range(2)]
    assert all(p.is_contiguous() and p.grad.stride() == p.stride() for p in parameters)
    return (results, [buffer.numpy() for buffer in net.buffers()]), step


@pytest.mark.parametrize(
    ("name", "images"), [(name, 4) for name in BETWEEN] + [("batch norm", 1), ("average pools", 1)]
)
def test_networks_match_with_their_gradients_and_statistics(name, images):
    found, expected = (train(lambda: Net(BETWEEN[name]()), backend, images)[0] for backend in ("replay", "eager"))
    assert_same(found, expected)


def test_pools_work_in_place_on_channels_last_images_and_the_cache_gives_the_same_bits(tmp_path, monkeypatch):
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    cold, _ = train(lambda: Net(nn.MaxPool2d(2)), "replay")
    monkeypatch.setattr(compiler, "lower", None)
    warm, step = train(lambda: Net(nn.MaxPool2d(2)), "replay")
    np.testing.assert_equal(warm, cold)
    calls = [pause._call for pause in step.outcome.program._pauses]
    assert len(calls) == 2
    assert all(call.args[0].strides[1] == 1 and not call.results for call in calls)


def test_the_number_of_threads_changes_no_bit():
    weight = nn.Parameter(torch.randn(32, 8, 4, 4))

    def function(x):
        x = x.detach().requires_grad_()
        y = F.conv2d(x, weight, None, 2).tanh()
        return y, torch.autograd.grad(y.sum(), [x, weight])

    (x,), step, before = (
        normal((16, 8, 30, 30))(np.random.default_rng(0)),
        make_step(function, grad=True),
        torch.get_num_threads(),
    )
    results = []
    try:
        for threads in (1, 2):
            torch.set_num_threads(threads)
            results.append(step(x / 10))
    finally:
        torch.set_num_threads(before)
    np.testing.assert_equal(*results)
    assert step.outcome.program.most_threads > 1
    assert_same(results[0], make_step(function, "eager", grad=True)(x / 10), tolerance=20)


@pytest.mark.parametrize(
    "target",
    [
        Target("x86_64-pc-windows-msvc", "skylake-avx512", "+avx,+avx512f"),
        Target("arm64-apple-darwin", "generic", "+neon"),
    ],
    ids=["avx512", "neon"],
)
def test_the_tiles_of_other_processors_are_right_too(target, tmp_path, monkeypatch):
    """Their shapes follow from the vector registers alone, so this processor can run them."""
    monkeypatch.setenv("CANTER_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("canter.replay.emit.WindowKernel", lambda loop, _, threads: WindowKernel(loop, target, threads))
    function = with_gradients(lambda x, weight: F.conv2d(x, weight, None, 2, 1))
    agree(function, normal((3, 20, 7, 9), (70, 20, 3, 3)), grad=True, tolerance=50)


@given(st.data())
def test_a_moved_view_has_the_same_elements(data):
    recorded = torch.arange(2 * 3 * 20).view(2, 3, 4, 5)
    stored = recorded.permute(0, 2, 3, 1).flatten()
    for _ in range(10):
        shape = data.draw(st.lists(st.integers(1, 4), max_size=3).map(tuple))
        strides = tuple(data.draw(st.sampled_from([1, 5, 20, 60, 0, 2, 7, 21])) for _ in shape)
        offset = data.draw(st.integers(0, 70))
        moved = _Order(3, 20).move(View(Buffer(0), torch.int64, offset, shape, strides))
        if moved and offset + sum((n - 1) * stride for n, stride in zip(shape, strides)) < 120:
            found = stored.as_strided(shape, moved.strides, moved.offset)
            assert torch.equal(found, recorded.as_strided(shape, strides, offset))
