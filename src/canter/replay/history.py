"""What one process hands to the next about a step, so that both choose alike between recording and eager PyTorch.

Programs cannot be handed on, but their keys can. Recording one of those again is free, as finding it would have been.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, TypedDict

import torch

from canter.replay.safety.guards import IMMUTABLE
from canter.replay.safety.reach import HOOKS, Reach


class StepHistory(TypedDict):
    credit: float
    passes: int
    programs: dict[str, list[str]]
    """For the name of each signature that has been met, the keys of the programs that may serve again."""


def name_of(signature: Any) -> str:
    """The same in any process, so an object counts only by its class."""
    return hashlib.sha256(repr(_outline(signature)).encode()).hexdigest()[:16]


def refusal_key(reach: Reach, modules: int | None = None, tensors: int | None = None) -> str:
    """In place of a program's key, for a refusal: the modes and hooks, whose change would lift it, as far as it got."""
    layers, weights = reach.modules[:modules], reach.tensors[:tensors]
    modes = [(type(layer), layer.training, *(len(vars(layer)[name]) for name in HOOKS)) for layer in layers]
    hooks = [(len(t._backward_hooks or ()), len(t._post_accumulate_grad_hooks or ())) for t in weights]
    everywhere = [len(getattr(torch.nn.modules.module, f"_global{name}")) for name in HOOKS]
    return f"refused {len(layers)} {len(weights)} {name_of((*modes, *hooks, *everywhere))}"


def standing_refusal(keys: list[str], reach: Reach) -> str | None:
    """The one among `keys` that would have kept this recording from being tried."""
    refusals = [key for key in keys if key.startswith("refused")]
    return next((key for key in refusals if key == refusal_key(reach, *map(int, key.split()[1:3]))), None)


def _outline(value: Any) -> Any:
    if isinstance(value, IMMUTABLE):
        return value
    if isinstance(value, tuple):
        return [*map(_outline, value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [_outline(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return getattr(value, "__qualname__", type(value).__qualname__)
