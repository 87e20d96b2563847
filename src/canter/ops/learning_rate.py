"""Setting one scheduled rate on an optimizer whose parameter groups have different ones."""

import math
from typing import Any

from torch.optim import Optimizer

_SCALE, _SCHEDULED = "lr_scale_to_schedule", "lr_of_schedule"
"""Keys that a group gets, so that its share of the scheduled rate is saved with it and survives a rate of zero."""


def update_learning_rate(optimizer: Optimizer, learning_rate: float, *, nominal: float | None = None) -> None:
    """Gives a single group `learning_rate`. Several groups keep the ratios between their rates.

    The group that gets `learning_rate` itself is the one whose rate was `nominal` (the schedule's first value), or
    else the optimizer's default, or else the first. A group that is added later has its rate measured against
    `nominal` too, and one that is edited against the scheduled rate of that moment.
    """
    groups = optimizer.param_groups
    if len(groups) == 1:
        (group,) = groups
        if learning_rate != optimizer.defaults.get("lr"):  # a group added later could not tell where this came from
            group[_SCALE], group[_SCHEDULED] = 1.0, learning_rate
        elif _SCALE in group:
            del group[_SCALE], group[_SCHEDULED]
        _set_rate(group, learning_rate)
        return
    if not all(map(_is_untouched, groups)):
        _measure_scales(optimizer, learning_rate, nominal)
    for group in groups:
        group[_SCHEDULED] = learning_rate
        _set_rate(group, learning_rate * group[_SCALE])


def _is_untouched(group: dict[str, Any]) -> bool:
    return _SCALE in group and _close(float(group["lr"]), group[_SCALE] * group[_SCHEDULED])


def _measure_scales(optimizer: Optimizer, learning_rate: float, nominal: float | None) -> None:
    """Finds the share of the scheduled rate for each group that is new or has been edited."""
    groups = optimizer.param_groups
    changed = [group for group in groups if not _is_untouched(group)]
    named = [float(rate) for rate in (nominal, optimizer.defaults.get("lr"), learning_rate) if rate]
    rates = [float(group["lr"]) for group in groups]
    anchored = len(changed) < len(groups)
    if not anchored:
        named = [rate for rate in named if any(_close(rate, other) for other in rates)]
    start = next((rate for rate in (*named, *rates) if rate), None)
    for group in changed:
        base = (anchored and group.get(_SCHEDULED)) or start
        group[_SCALE] = float(group["lr"]) / base if base else group.get(_SCALE, 1.0)


def _close(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=1e-6)


def _set_rate(group: dict[str, Any], rate: float) -> None:
    if hasattr(group["lr"], "fill_"):
        group["lr"].fill_(rate)
    else:
        group["lr"] = rate
