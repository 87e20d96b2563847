"""Making the ranks' networks equal, and checking that they have stayed so."""

import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from canter import replay
from canter.distributed.group import Group
from canter.distributed.launch import RankError
from canter.replay.tree import leaves_of, map_leaves
from canter.training.parameters import parts_of

ROUNDING = 2e-5
"""Of the largest weight. Processors of two kinds step on the same gradients with other last bits, which add up."""


def checksum(tensors: Iterable[Tensor]) -> int:
    total = 0
    for tensor in tensors:
        dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
        total = zlib.crc32(dense.contiguous().view(-1).view(torch.uint8).numpy(force=True).data, total)
    return total


def _networks(model: Any) -> list[nn.Module]:
    return [part for part in parts_of(model).values() if isinstance(part, nn.Module)]


def weights_of(model: Any) -> list[Tensor]:
    return [weight for network in _networks(model) for weight in network.parameters()]


def buffers_of(model: Any) -> list[Tensor]:
    """Those that `save` keeps. The others are caches and scratch, which are each rank's own."""
    found = {
        id(buffer): buffer
        for network in _networks(model)
        for module in network.modules()
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }
    return list(found.values())


def _on_cpu(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach().cpu() if isinstance(leaf, Tensor) else leaf, tree)


def copy_from_first(group: Group, model: Any) -> None:
    """Gives every rank the networks and optimizer state of rank 0."""
    states = model.get_parameters()
    own = checksum(leaf for leaf in leaves_of(states) if isinstance(leaf, Tensor))
    if len(set(group.gather("the comparison of weights", own))) > 1:
        replay.unseal()
        states = group.broadcast("the copying of weights", None if group.rank else _on_cpu(states))
        if group.rank:
            model.set_parameters(states)


def average_buffers(group: Group, model: Any) -> None:
    """Such as batch norm's. One that is equal everywhere keeps its bits, and one of integers becomes rank 0's."""
    buffers = buffers_of(model)
    sums = group.gather("the comparison of buffers", [checksum([buffer]) for buffer in buffers])
    unequal = [buffer for buffer, each in zip(buffers, zip(*sums)) if len(set(each)) > 1]
    for buffer, each in zip(unequal, zip(*group.gather("the averaging of buffers", _on_cpu(unequal)))):
        mean = sum(one.double() for one in each) / len(each) if buffer.is_floating_point() else each[0]
        buffer.detach().copy_(torch.as_tensor(mean))


def mend_rounding(group: Group, model: Any, has_averaged: bool) -> None:
    """For weights that differ after an update. Raises unless that is by rounding alone."""
    own = torch.cat([weight.detach().reshape(-1).float().cpu() for weight in weights_of(model)])
    first = group.broadcast("the measuring of drift", own)
    gap = float((own - first).abs().max()) if own.shape == first.shape else float("inf")
    gaps, limit = group.gather("the measuring of drift", gap), ROUNDING * float(first.abs().max())
    for number, gap in enumerate(gaps):
        if not gap <= (limit if has_averaged else 0.0):
            raise RankError(
                f"At step {model.num_timesteps:,}, the weights of rank {number} differ from rank 0's by up to "
                f"{gap:.3g}. A callback that changes weights must change them alike on every rank, and a `train` that "
                "steps an optimizer itself must first call canter.distributed.average_gradients(parameters)."
            )
    copy_from_first(group, model)
