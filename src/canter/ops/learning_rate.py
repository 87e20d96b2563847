"""Setting one scheduled rate on an optimizer whose parameter groups have different ones."""

import math
from typing import Any

from torch.optim import Optimizer

_SCALE, _SCHEDULED = "lr_scale_to_schedule", "lr_of_schedule"
"""Keys that each of several groups gets, so that its rate is saved with it and survives a scheduled rate of zero."""


def update_learning_rate(optimizer: Optimizer, learning_rate: float, *, nominal: float | None = None) -> None:
    """Gives a single group `learning_rate`. Several groups keep the ratios between their rates.

    The group that gets `learning_rate` itself is the one whose rate was `nominal` (the schedule's first value), or
    else the optimizer's default, or else the first. A group that is added or edited later takes its ratio from that.
    """
    groups = optimizer.param_groups
    if len(groups) == 1:
        if _SCALE in groups[0]:
            del groups[0][_SCALE], groups[0][_SCHEDULED]
        _set_rate(groups[0], learning_rate)
        return
    rates = [float(group["lr"]) for group in groups]
    untouched = [_SCALE in g and _close(rate, g[_SCALE] * g[_SCHEDULED]) for g, rate in zip(groups, rates)]
    if not all(untouched):
        anchors = [group[_SCHEDULED] for group, kept in zip(groups, untouched) if kept]
        named = [rate for rate in (learning_rate, nominal, optimizer.defaults.get("lr")) if rate is not None]
        matching = [float(rate) for rate in named if any(_close(float(rate), other) for other in rates)]
        base = next((rate for rate in (*anchors, *matching, *rates) if rate), None)
        for group, rate, kept in zip(groups, rates, untouched):
            if not kept:
                group[_SCALE] = rate / base if base else group.get(_SCALE, 1.0)
    for group in groups:
        group[_SCHEDULED] = learning_rate
        _set_rate(group, learning_rate * group[_SCALE])


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if hasattr(group["lr"], "fill_"):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
