"""Snapshots of a network. Its buffers, such as a normaliser's statistics, are a part of them."""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

Weights = dict[str, Tensor]


def live_weights(network: nn.Module) -> Weights:
    """Views, which follow its training."""
    return {name: tensor.detach() for name, tensor in chain(network.named_parameters(), network.named_buffers())}


def snapshot(weights: Weights) -> Weights:
    return {name: tensor.to("cpu", copy=True) for name, tensor in weights.items()}


def put_weights(live: Weights, weights: Weights) -> None:
    """In place, so that the programs recorded for their network stay good."""
    for name, tensor in live.items():
        tensor.copy_(weights[name])


def fits(weights: Any, network: nn.Module) -> bool:
    def shapes(of: Weights) -> dict[str, Any]:
        return {name: tensor.shape if torch.is_tensor(tensor) else None for name, tensor in of.items()}

    return isinstance(weights, dict) and shapes(weights) == shapes(live_weights(network))
