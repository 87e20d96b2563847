"""Operators with no native form run in ATen, between native segments."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from canter import replay
from tests.replay.oracle import agree, assert_same, gradients_of, make_step, normal


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        return self.attention(x, x, x, need_weights=False)[0]


class Embedding(nn.Embedding):
    def forward(self, x):
        return super().forward(x.abs().clamp(max=4).long())


NETWORKS = {
    "convolution": (
        lambda: nn.Sequential(nn.Conv2d(2, 4, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 3, 1), nn.AvgPool2d(2)),
        (3, 2, 10, 10),
    ),
    "batch norm": (lambda: nn.Sequential(nn.Linear(5, 6, bias=False), nn.BatchNorm1d(6), nn.Tanh()), (9, 5)),
    "group norm": (lambda: nn.GroupNorm(2, 4), (3, 4, 5)),
    "dropout": (lambda: nn.Sequential(nn.Dropout(0.3), nn.Linear(5, 6), nn.Dropout(0.5), nn.RReLU()), (9, 5)),
    "lstm": (lambda: nn.LSTM(4, 6, 2), (5, 3, 4)),
    "gru": (lambda: nn.GRU(4, 6), (3, 3, 4)),
    "attention": (Attention, (2, 5, 8)),
    "transformer": (lambda: nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), (2, 5, 8)),
    "embedding": (lambda: Embedding(5, 4, padding_idx=1), (7, 2)),
    "glu": (lambda: nn.Sequential(nn.Linear(5, 6), nn.GLU()), (9, 5)),
}


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("name", NETWORKS)
def test_networks_match_with_their_gradients_and_statistics(name, training):
    make, shape = NETWORKS[name]

    def run(backend):
        torch.manual_seed(0)
        net, rng = make().train(training), np.random.default_rng(0)
        parameters = list(net.parameters())

        def function(x):
            y = net(x * 0.5)
            y = y[0] if isinstance(y, tuple) else y
            if training:
                replay.backward(y.tanh().square().mean(), parameters)
            return y + 1, gradients_of(parameters)

        step = make_step(function, backend, grad=training)
        results = [step(*normal(shape)(rng)) for _ in range(3)]
        return results, [buffer.numpy() for buffer in net.buffers()], torch.rand(1).numpy()

    assert_same(run("replay"), run("eager"))


def test_an_unread_random_operator_still_advances_the_generator():
    def run(backend):
        torch.manual_seed(0)
        step = make_step(lambda x: [torch.rand(3), x + torch.randn(4), x.clone().uniform_()][1:], backend)
        return [step(np.zeros(4, "f")) for _ in range(3)]

    assert_same(run("replay"), run("eager"))


def foreach(x):
    parts = torch._foreach_mul([x + 1, x[0]], 2.0)
    torch._foreach_add_(parts, [x, x[1]])
    return [part * 2 for part in parts], list(torch._foreach_norm(parts))


def assignment(x):
    x = x * 2
    x[torch.tensor([0, 2]), 1] = 5.0
    torch.add(x[0], 1, out=x[1])
    return x + 1


@pytest.mark.parametrize(
    "function",
    [
        foreach,
        assignment,
        lambda x: ((x * 2).half() * 3).bfloat16().float() + 1,
        lambda x: torch.fft.rfft(x + 1).abs() * 2,
        lambda x: [*(x * 2).kthvalue(2, 1), *(x + 1).topk(2)],
        lambda x: torch.as_strided_scatter(x * 2, x[0, :2] + 1, (2,), (3,), 1),
        lambda x: torch.slice_scatter((x * 2)[1:], x[:1] + 1, 0, 0, 1),
        lambda x: F.pad(x * 2, (1, 1)).flip(0).roll(1) + 1,
        lambda x: torch.linalg.solve(x @ x.t() + torch.eye(4), x),
    ],
)
def test_other_operators_match(function):
    assert agree(function, normal((4, 6)), native=False).aten_calls
