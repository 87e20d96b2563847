"""Two walks over a module tree that run on every `predict`, where PyTorch's own take longer than the network."""

from itertools import repeat
from operator import setitem
from typing import Any

import torch
from torch import nn

from canter.replay.safety.guards import MISSING, Guards
from canter.replay.safety.probes import load_prober

_STOCK_METHODS = {"train": nn.Module.train, "__setattr__": nn.Module.__setattr__}


class TrainingSwitch:
    """Does `module.train(mode)` from a list of the tree, which it keeps for as long as that stays as it is."""

    def __init__(self) -> None:
        self._root: nn.Module | None = None
        self._guards = Guards()
        self._states: list[dict[str, Any]] | None = None
        """None if some module's `train` does more than set a flag."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def set(self, root: nn.Module, mode: bool) -> None:
        if not load_prober.cache_info().currsize:  # guards that Python checks take longer than a walk
            _walk(root, mode)
            return
        if root is not self._root or not self._guards.hold():
            self._survey(root)
        if self._states is None:
            root.train(mode)
        else:
            any(map(setitem, self._states, repeat("training"), repeat(mode)))

    def _survey(self, root: nn.Module) -> None:
        guards, states, stock = Guards(), [], True
        for module in root.modules():
            states.append(vars(module))
            guards.contents(guards.entry(vars(module), "_modules"))
            cls = guards.attribute(module, "__class__")
            stock &= guards.entry(vars(module), "train") is MISSING
            for name, method in _STOCK_METHODS.items():
                stock &= guards.attribute(cls, name) is method
        self._root, self._guards, self._states = root, guards, states if stock else None


def _walk(module: nn.Module, mode: bool) -> None:
    cls, state = type(module), vars(module)
    if (
        "train" in state
        or cls.train is not _STOCK_METHODS["train"]
        or cls.__setattr__ is not _STOCK_METHODS["__setattr__"]
    ):
        module.train(mode)
        return
    state["training"] = mode
    for child in state["_modules"].values():
        if child is not None:
            _walk(child, mode)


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
