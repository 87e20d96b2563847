"""What lets a model stop cleanly at a bad step or a bad loss, and say where."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from canter import replay
from canter.data.checks import Watch
from canter.envs.faults import BadStepError, is_finite
from canter.envs.structure import describe, leaf_at, leaves
from canter.ops.gradients import BadLossError, is_invalid_distribution
from canter.ops.targets import may_have_buffers

LARGEST_STATISTIC = 1 << 16
"""Elements. A larger buffer is taken for a constant table, which would be slow to copy on each gradient step."""
_COLUMNS = ("observations", "next_observations", "actions", "rewards", "values", "log_probs", "advantages", "returns")


class Backup:
    """A network's buffers as they were before a gradient step. Batch norm moves its own before any loss is known."""

    def __init__(self, network: nn.Module) -> None:
        self.backed_up = network
        self._copies: list[tuple[Tensor, Tensor]] = []

    @replay.trusted
    def take(self) -> None:
        if not (self._copies or may_have_buffers(self.backed_up)):
            return
        with replay.unrecorded():
            live = [
                buffer
                for buffer in self.backed_up.buffers()
                if not nn.parameter.is_lazy(buffer) and buffer.layout == torch.strided and not buffer.is_quantized
                if 0 < buffer.numel() <= LARGEST_STATISTIC
            ]
            known = [(id(buffer), copy.shape, copy.dtype, copy.device) for buffer, copy in self._copies]
            if known != [(id(buffer), buffer.shape, buffer.dtype, buffer.device) for buffer in live]:
                self._copies = [(buffer, buffer.detach().clone()) for buffer in live]
        replay.watch(vars(self), "_copies")
        for buffer, copy in self._copies:
            copy.copy_(buffer.detach())

    def restore(self) -> None:
        for buffer, copy in self._copies:
            if not buffer.equal(copy):
                buffer.detach().copy_(copy)


class Safeguards:
    """One model's checks, kept because they take longer to make than to run. None of this is state."""

    _watch: Watch | None = None
    _backup: Backup | None = None

    def watch(self, model: Any, env: Any, anew: bool = False) -> Watch:
        if anew or self._watch is None or self._watch.env is not env:
            self._watch = Watch(env, vars(model), lambda: model.check_finite)
        return self._watch

    def backup(self, model: Any) -> Backup | None:
        """None if the user has turned the checks off."""
        if not model.check_finite:
            return None
        if self._backup is None or self._backup.backed_up is not model.policy:
            self._backup = Backup(model.policy)
        return self._backup


def explain_update(error: ValueError, model: Any, backup: Backup | None, buffer: Any) -> ValueError | None:
    """If a check has stopped a gradient step, puts the statistics back and returns the error to raise."""
    if isinstance(error, BadStepError):  # from sampling, which comes before `Backup.take`
        error.step = model.num_timesteps
        return error
    if isinstance(error, BadLossError):
        problem = str(error)
    elif backup is not None and is_invalid_distribution(error):
        problem = "The policy's action distribution is not finite"
    else:
        return None
    if backup is not None:
        backup.restore()
    advice = _bad_entry(model, buffer) or "lower the learning rate, scale the rewards, or look at any loss of your own"
    return BadLossError(
        f"{problem} in the update at step {model.num_timesteps:,}. It has not reached the weights; {advice}."
    )


def _bad_entry(model: Any, buffer: Any) -> str | None:
    """Where a buffer holds a number that did not come by way of the checks, but from a file, say, or a callback."""
    for name in _COLUMNS:
        column = getattr(buffer, name, None)
        is_nested = "observations" in name and isinstance(column, dict | tuple)
        for path in [path for path, _ in leaves(model.observation_space)] if is_nested else [()]:
            array = leaf_at(column, path)
            if type(array) is np.ndarray and array.dtype.kind == "f" and not is_finite(array):
                place = np.unravel_index(np.abs(array).argmax(), array.shape)  # which finds the first NaN too
                return f"the buffer's {describe(path, name)}{[*map(int, place)]} is {array[place]:g}"
    return None
