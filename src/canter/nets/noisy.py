"""Linear layers that learn how much noise to put on their own weights (Fortunato et al. 2018)."""

import math

import torch
from torch import Tensor, nn

from canter import replay

FIRST_SIGMA = 0.5


class NoisyLinear(nn.Linear):
    """`weight` and `bias` are the means. A noisy call draws new factorised noise, which the whole batch shares."""

    _row_wise = True

    def __init__(self, in_features: int, out_features: int, bias: bool = True) -> None:
        super().__init__(in_features, out_features, bias)  # whose uniform range is already the paper's
        sigma = FIRST_SIGMA / math.sqrt(in_features)
        self.weight_sigma = nn.Parameter(torch.full((out_features, in_features), sigma))
        self.bias_sigma = nn.Parameter(torch.full((out_features,), sigma)) if bias else None

    def forward(self, input: Tensor, noisy: bool = False) -> Tensor:
        weight, bias = self.weight, self.bias
        if noisy:
            normal = replay.draw("normal", (self.in_features + self.out_features,), like=weight)
            before, after = (normal.sign() * normal.abs().sqrt()).split([self.in_features, self.out_features])
            weight = weight + self.weight_sigma * (after.unsqueeze(1) * before)
            bias = bias if self.bias_sigma is None else bias + self.bias_sigma * after
        return nn.functional.linear(input, weight, bias)


def run_layers(layers: nn.Sequential, features: Tensor, noisy: bool) -> Tensor:
    """`layers(features)`, with noise in each `NoisyLinear` if `noisy`."""
    if not noisy:
        return layers(features)
    for layer in layers:
        features = layer(features, noisy=True) if isinstance(layer, NoisyLinear) else layer(features)
    return features
