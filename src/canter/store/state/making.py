"""Objects that a run made as it went, and that the fresh script therefore lacks. No constructor runs."""

import copy
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ConstantLR, LRScheduler

from canter.store.state.kinds import is_users, package_of


def may_be_named(cls: type, packages: Collection[str]) -> bool:
    """Whether a file may bring this class into a run: only the kinds that a run is made of."""
    if cls.__module__.startswith(("torch.nn.modules.", "torch.optim.")):
        return True
    return package_of(cls) in packages or is_users(cls) or cls is SimpleNamespace


def blank(cls: Any, packages: Collection[str], models: Iterable[object]) -> Any:
    """An instance to fill, or None. A copy of one of `models` has the parts that are not data, too."""
    like: Any = next((each for each in models if type(each) is cls), None)
    if hasattr(like, "_copy_to_fill"):
        return like._copy_to_fill()
    if isinstance(like, nn.Module):
        return copy.deepcopy(like)
    if not may_be_named(cls, packages) or hasattr(cls, "__del__"):
        return None
    try:
        is_native = package_of(cls) in ("canter", "types") or issubclass(cls, dict | list)
        made = cls.__new__(cls) if is_native else object.__new__(cls)
    except TypeError:
        return None
    if isinstance(made, nn.Module):
        nn.Module.__init__(made)
    elif isinstance(made, Optimizer):
        made.param_groups = []
        Optimizer.__setstate__(made, {"defaults": {}})  # which makes the tables of hooks
    return made


def rejoin(made: Any) -> None:
    """A learning-rate scheduler wraps its optimizer's `step`, which is then PyTorch's own, to the last bit."""
    optimizer = vars(made).get("optimizer") if isinstance(made, LRScheduler) else None
    if optimizer is not None and "step" not in vars(optimizer):
        groups = [dict(group) for group in optimizer.param_groups]
        ConstantLR(optimizer, factor=1.0)
        for group, was in zip(optimizer.param_groups, groups):
            group.update(was)
