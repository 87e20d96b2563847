"""The dense and recurrent layers, with the first weights that ML-Agents' settings were tuned for."""

import math
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

NORMALIZED_LIMIT = 5.0


def linear(fan_in: int, fan_out: int, gain: float = 1.0, init: Literal["kaiming", "xavier"] = "kaiming") -> nn.Linear:
    """A layer with no bias at first. "kaiming" is normal with a variance of 1 / `fan_in`; "xavier" is uniform."""
    layer = nn.Linear(fan_in, fan_out)
    if init == "kaiming":
        nn.init.normal_(layer.weight, std=gain / math.sqrt(fan_in))
    else:
        nn.init.xavier_uniform_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def value_layer(fan_in: int, heads: int) -> nn.Linear:
    """An output for each reward signal, each with the first weights of a layer of its own."""
    layer = linear(fan_in, heads, init="xavier")
    layer.weight.detach().mul_(math.sqrt((fan_in + heads) / (fan_in + 1)))
    return layer


def swish_layers(fan_in: int, width: int, count: int) -> nn.Sequential:
    layers = nn.Sequential()
    for place in range(count):
        layers.extend([linear(width if place else fan_in, width), nn.SiLU()])
    return layers


def lstm(fan_in: int, memory_size: int) -> nn.LSTM:
    """One layer, whose hidden and cell states together have `memory_size` entries."""
    if memory_size <= 0 or memory_size % 2:
        raise ValueError(f"memory_size must be even and positive, not {memory_size}: it holds two states of an LSTM.")
    layer = nn.LSTM(fan_in, memory_size // 2)
    with torch.no_grad():
        for name, parameter in layer.named_parameters():
            gates = parameter.chunk(4)
            if name.startswith("weight"):
                for gate in gates:
                    nn.init.xavier_uniform_(gate)
            else:
                parameter.zero_()
                gates[1].fill_(1)  # it starts out remembering (Jozefowicz et al. 2015)
    return layer


class RunningNormalizer(nn.Module):
    """Standardises vectors by all that `update` has been given, and by one made-up sample of mean 0 and variance 1."""

    _row_wise = True
    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.ones((), dtype=torch.int64))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, vectors: Tensor) -> Tensor:
        return ((vectors - self.mean) / self.variance.sqrt()).clamp(-NORMALIZED_LIMIT, NORMALIZED_LIMIT)

    def update(self, rows: int, mean: np.ndarray, variance: np.ndarray) -> None:
        """Takes in the moments of a batch (Chan et al. 1979). In place, since recorded steps hold these addresses."""
        old_mean, old_variance = self.mean.numpy(force=True), self.variance.numpy(force=True)
        share, shift = rows / (int(self.count) + rows), mean - old_mean
        spread = old_variance + share * (variance - old_variance + (1 - share) * shift * shift)
        self.variance.copy_(torch.from_numpy(spread))
        self.mean.copy_(torch.from_numpy(old_mean + share * shift))
        self.count.add_(rows)


class GoalLayer(nn.Module):
    """A Swish layer whose weights a second network works out from each row's goal (Ha et al. 2017)."""

    _row_wise = True

    def __init__(self, fan_in: int, width: int, goal_size: int) -> None:
        super().__init__()
        self.shape = fan_in, width
        self.reader = nn.Sequential(*swish_layers(goal_size, width, 2), nn.LayerNorm(width, elementwise_affine=False))
        # Uniform within 1 / sqrt(width * fan_in), so that the weights it writes are as large as an ordinary layer's.
        self.writer = nn.Linear(width, fan_in * width)
        nn.init.uniform_(self.writer.weight, -((width * fan_in) ** -0.5), (width * fan_in) ** -0.5)
        nn.init.zeros_(self.writer.bias)
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, inputs: Tensor, goals: Tensor) -> Tensor:
        weights = self.writer(self.reader(goals)).reshape(-1, *self.shape)
        return nn.functional.silu((inputs.unsqueeze(1) @ weights).squeeze(1) + self.bias)
