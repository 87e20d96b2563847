"""Averages over the ranks as an operator, so that a step which takes them is still recorded and replayed.

A program runs native code up to the operator, and again after it.
"""

import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from canter import replay
from canter.distributed.group import open_group
from canter.distributed.launch import RankError, world_size

_rehearsing: set[int] = set()
"""Threads that are recording the operator. A recording is undone and run again, and one rank may need one when the
others do not, so it must not talk to them."""


def _average_in_place(values: Tensor) -> None:
    if threading.get_ident() in _rehearsing:
        return
    if (group := open_group()) is not None:
        group.average(values)
    elif world_size() > 1:
        raise RankError(
            "canter.distributed averages only during `learn`, and on its thread. Elsewhere, use "
            "torch.distributed.all_reduce."
        )


_library = torch.library.Library("canter", "FRAGMENT")
_library.define("average_(Tensor(a!) values) -> ()")
_library.impl("average_", _average_in_place, "CompositeExplicitAutograd")
_OPERATOR = torch.ops.canter.average_.default


@replay.trusted
def average(values: Tensor) -> Tensor:
    """The mean over the ranks, with no gradient. For a process on its own, a copy.

    Every rank must call it at the same point of the update, with the same shape and dtype.
    """
    if not values.is_cpu:
        replay.refuse("averages over the ranks")
    result = values.detach().clone(memory_format=torch.contiguous_format)
    if not replay.is_recording():
        _OPERATOR(result)
        return result
    with replay.unrecorded():
        _rehearsing.add(thread := threading.get_ident())
    try:
        _OPERATOR(result)
    finally:
        _rehearsing.discard(thread)
    return result


@replay.trusted
def average_gradients(parameters: Sequence[Tensor]) -> None:
    """Replaces each `.grad` with its mean over the ranks, in one exchange. Call it before clipping."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    if not trainable:
        return
    grads = [parameter.grad for parameter in trainable]
    if any(grad is not None and grad.is_sparse for grad in grads):
        raise RankError("Sparse gradients cannot be averaged over the ranks. Make the layer with sparse=False.")
    with torch.no_grad():
        parts = [torch.zeros_like(each) if grad is None else grad for each, grad in zip(trainable, grads)]
        is_there = parts[0].new_tensor([grad is not None for grad in grads])
        joined = average(torch.cat([*(part.reshape(-1) for part in parts), is_there]))
        *means, shares = joined.split([*(part.numel() for part in parts), len(parts)])
        for parameter, grad, part, mean, share in zip(trainable, grads, parts, means, shares.unbind()):
            part.copy_(mean.view(part.shape))
            if grad is None and not replay.is_recording() and share > 0:  # a `forward` has branched on its data
                parameter.grad = part
