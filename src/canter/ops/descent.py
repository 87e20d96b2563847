"""One gradient step, for a step function of your own (docs/own-algorithm.md)."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from canter import replay
from canter.ops import optimizers
from canter.ops.gradients import clipped_backward, require_finite

__all__ = ["Settings", "descend", "settings_of"]


class Settings(NamedTuple):
    """An optimizer's settings as an argument of a step, so that a new learning rate needs no new program."""

    numbers: np.ndarray | Tensor | None
    switches: tuple[optimizers.Switches, ...]
    problem: str | None
    """Why the optimizer has to step in Python, if it does."""


def settings_of(optimizer: Optimizer) -> Settings:
    """What `optimizer` is set to now. Call this outside the step, for each call of it."""
    if problem := optimizers.why_not_recordable(optimizer):
        return Settings(None, (), problem)
    return Settings(optimizers.read_settings(optimizer), optimizers.read_switches(optimizer), None)


@replay.trusted
def descend(
    loss: Tensor, optimizer: Optimizer, settings: Settings, max_grad_norm: Tensor | float | None = None
) -> None:
    """Does the work of `zero_grad`, `backward`, `clip_grad_norm_` and `step`, in a form that can be replayed.

    Only the optimizer's own parameters get gradients. If the loss or its gradient is not finite, this raises
    `BadLossError` and leaves the weights as they were.

    :param settings: `settings_of(optimizer)`, as the step function was given it.
    :param max_grad_norm: gradients are scaled down to this joint norm.
    """
    if settings.problem:
        replay.refuse(f"steps an optimizer in Python: {settings.problem}")
    elif not isinstance(settings.numbers, Tensor):
        replay.refuse("has to get settings_of(optimizer) as an argument of the step")
    require_finite(loss, "loss")
    clipped_backward(loss, optimizer, max_grad_norm, "loss")
    if isinstance(settings.numbers, Tensor):
        optimizers.step(optimizer, settings.numbers, settings.switches)
    else:
        optimizer.step()
