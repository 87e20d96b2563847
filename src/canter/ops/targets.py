"""What a value is trained towards, and the slow copies of networks that such targets come from."""

from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from canter import replay

Item = TypeVar("Item")


def td_target(batch: Any, next_values: Tensor) -> Tensor:
    """The reward plus the discounted value of what follows, unless the episode was over. [batch, any]."""
    return batch.rewards + (1 - batch.dones) * batch.discounts * next_values


def categorical_projection(atoms: Tensor, probs: Tensor, support: Tensor) -> Tensor:
    """Shares each atom's probability between its neighbours on an even `support` (Bellemare et al. 2017, eq. 7).

    `atoms`, `probs` and the result are [batch, atom].
    """
    spacing = (support[-1] - support[0]) / (len(support) - 1)
    distances = (atoms.clamp(support[0], support[-1]).unsqueeze(1) - support.unsqueeze(1)).abs()
    return ((1 - distances / spacing).clamp_min(0) * probs.unsqueeze(1)).sum(2)


def zip_strict(*iterables: Iterable[Item]) -> Iterable[tuple[Item, ...]]:
    """`zip` that raises ValueError if the lengths differ."""
    return zip(*iterables, strict=True)


def polyak_update(params: Iterable[Tensor], target_params: Iterable[Tensor], tau: Tensor | float) -> None:
    """Moves each of `target_params` the share `tau` of the way to its counterpart, in place."""
    with torch.no_grad():
        for source, target in zip(params, target_params, strict=True):
            target.lerp_(source, tau)


@replay.trusted
def may_have_buffers(network: nn.Module) -> bool:
    """Eagerly this spares most networks the walk of `buffers()`, which takes as long as a small layer's gradient."""
    if replay.is_recording():
        return True
    modules = [network]
    for module in modules:
        state = vars(module)
        if state["_buffers"]:
            return True
        modules += [child for child in state["_modules"].values() if child is not None]
    return False


def get_parameters_by_name(model: nn.Module, included_names: Iterable[str]) -> list[Tensor]:
    """The tensors of the state dict whose keys contain any of these strings."""
    parts = tuple(included_names)
    return [tensor for key, tensor in model.state_dict().items() if any(part in key for part in parts)]


def follow(network: nn.Module, target: nn.Module, tau: Tensor) -> None:
    """One Polyak step of a target network. Batch normalisation's statistics are averages already, and are copied."""
    if replay.is_recording():
        polyak_update(network.parameters(), target.parameters(), tau)
    elif targets := tuple(target.parameters()):  # the same bits, sooner
        with torch.no_grad():
            torch._foreach_lerp_(targets, tuple(network.parameters()), float(tau))
    if not may_have_buffers(network):
        return
    with torch.no_grad():
        for (name, statistic), copy in zip(network.named_buffers(), target.buffers(), strict=True):
            if "running_" in name:
                copy.copy_(statistic)
