"""Running a batch of any size through a few fixed sizes, since each size is a program to compile."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import nn
from torch.nn.modules import module as torch_module

from canter.nets.distributions import CompositeDistribution, StateDependentNoiseDistribution
from canter.replay.tree import map_leaves

LARGEST_BATCH = 1024

_ROW_WISE_LAYERS = frozenset(
    {
        *(nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.Identity, nn.Sequential, nn.ModuleDict, nn.ModuleList),
        *(nn.Tanh, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.PReLU, nn.ELU, nn.CELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
        *(nn.Sigmoid, nn.LogSigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
        *(nn.Conv2d, nn.MaxPool2d),
    }
)


def is_stock_row_wise(part: object) -> bool:
    """Whether an object's own class, and not a base, declares `_row_wise`, and no method is replaced on the object."""
    return vars(type(part)).get("_row_wise", False) and not has_replaced_method(part)


def has_replaced_method(part: object) -> bool:
    cls: type = type(part)
    return not _method_names(cls).isdisjoint(vars(part))


@functools.cache
def _method_names(stock_class: type) -> frozenset[str]:
    return frozenset(name for name in dir(stock_class) if callable(getattr(stock_class, name, None)))


def acts_row_by_row(family: Any, deterministic: bool) -> bool:
    """Whether a distribution's action for one row is certain not to depend on the others, or on how many there are."""
    if type(family) is StateDependentNoiseDistribution:  # which weights a sample uses depends on the batch's size
        return deterministic and not has_replaced_method(family)
    parts = family.parts if isinstance(family, CompositeDistribution) else []
    return all(is_stock_row_wise(part) for part in (family, *parts))


def is_hooked(module: nn.Module) -> bool:
    """Whether calling a module does anything but run its class's `forward`."""
    own = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    everywhere = torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks
    return any(own + everywhere) or getattr(module.forward, "__func__", None) is not type(module).forward


def rows_are_independent(root: nn.Module) -> bool:
    """Whether it is certain that extra rows change nothing for the others, and that nothing would notice them."""
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return False
    pending: list[nn.Module | None] = [root]  # `root.modules()` takes several times as long
    for module in pending:
        if module is not None:
            state = module.__dict__
            if not _is_row_wise(module) or state["_forward_hooks"] or state["_forward_pre_hooks"] or "forward" in state:
                return False
            if state["_modules"]:
                pending += dict.fromkeys(state["_modules"].values())
    return True


def _is_row_wise(module: nn.Module) -> bool:
    if type(module) in _ROW_WISE_LAYERS:
        return True
    if type(module) is nn.Flatten:
        return module.start_dim > 0
    if type(module) in (nn.Dropout, nn.LSTM, nn.GRU):
        return not module.training
    return is_stock_row_wise(module)


def is_padded_size(rows: int) -> bool:
    """Whether `run_padded` would leave a batch of this size as it is."""
    return rows & (rows - 1) == 0 and rows <= LARGEST_BATCH


def run_padded(run: Callable[..., Any], batch: Any, rows: int, state: Any = ()) -> Any:
    """`run(batch, *state)`, worked out in chunks whose sizes are powers of two, filled up by repeating the last row.

    :param state: arrays with their rows on the second axis. With any, the result is an array and a new state.
    """
    results, states = [], []
    for first in range(0, rows, LARGEST_BATCH):
        count = min(rows - first, LARGEST_BATCH)
        index = np.arange(first, first + (1 << (count - 1).bit_length()))
        result = run(_take(batch, index, 0), *_take(state, index, 1))
        results.append((result[0] if state else result)[:count])
        states.append([part[:, :count] for part in result[1]] if state else [])
    whole = results[0] if len(results) == 1 else np.concatenate(results)
    return (whole, tuple(np.concatenate(parts, axis=1) for parts in zip(*states))) if state else whole


def _take(batch: Any, index: np.ndarray, axis: int) -> Any:
    return map_leaves(lambda leaf: None if leaf is None else leaf.take(index, axis=axis, mode="clip"), batch)
