"""Two walks over a module tree that run on every `predict`, where PyTorch's own take longer than the network."""

from collections.abc import Iterable

import torch
from torch import nn

_TRAIN, _SETATTR = nn.Module.train, nn.Module.__setattr__


def set_training(modules: Iterable[nn.Module | None], mode: bool) -> None:
    """`module.train(mode)` for each, which is really called only where it would do more than set flags."""
    for module in modules:
        if module is None:
            continue
        cls, state = type(module), module.__dict__
        if cls.train is not _TRAIN or cls.__setattr__ is not _SETATTR or "train" in state:
            module.train(mode)
            continue
        state["training"] = mode
        if children := state["_modules"]:
            set_training(dict.fromkeys(children.values()), mode)  # like `children()`, once each


def first_device(module: nn.Module) -> torch.device | None:
    """The device of the first of `module.parameters()`, if there are any."""
    state = module.__dict__
    if parameters := state["_parameters"]:
        for parameter in parameters.values():
            if parameter is not None:
                return parameter.device
    previous = None
    for child in state["_modules"].values():
        if child is not previous and child is not None and (device := first_device(child)) is not None:
            return device
        previous = child
    return None
