"""Epochs of minibatch gradient steps over one rollout, for any loss."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import replay
from canter.data.rollout import as_minibatch, overridden
from canter.ops import optimizers
from canter.ops.gradients import clipped_backward, require_finite
from canter.replay.step import CPU
from canter.replay.tree import map_leaves
from canter.training.engine import Engine
from canter.training.hyper import Hyper, HyperLayout
from canter.training.safeguards import Backup, explain_update
from canter.training.sealing import is_stock_method


class Loss(NamedTuple):
    total: Tensor
    statistics: Tensor
    """Numbers to log, [count]."""
    stop: Tensor | None = None
    """If true, neither this minibatch nor any later one is learned from."""


LossFunction = Callable[[Any, Hyper], Loss]


class Fit(NamedTuple):
    statistics: np.ndarray
    """A row for each minibatch whose loss was computed."""
    last_epoch: int
    """The row at which the last epoch began."""
    epochs: int
    """How many were begun."""
    stopped: bool


@dataclass(unsafe_hash=True, slots=True)  # it never changes, but a frozen one takes several times as long to make
class _Job:
    """What is constant in a program."""

    loss: LossFunction
    optimizer: Optimizer
    statistics: int
    hyper: HyperLayout
    switches: tuple[optimizers.Switches, ...]
    backup: Backup | None
    """None if losses are not checked."""
    terms: tuple[tuple[str, int], ...]
    """The name and place of each statistic that is a term of the loss."""


def fit(
    engine: Engine,
    loss: LossFunction,
    statistics: int,
    optimizer: Optimizer,
    buffer: Any,
    hyper: dict[str, Any],
    epochs: int,
    batch_size: int | None,
    device: torch.device,
    model: Any,
    names: Sequence[str],
) -> Fit:
    """Descends `loss`, which reports this many `statistics`. Gradients are clipped to `hyper["max_grad_norm"]`.

    A minibatch whose loss or gradient is not finite raises `BadLossError`, which goes by the statistics' `names`.
    """
    work = engine, loss, statistics, optimizer, buffer, hyper, device, model, names
    job, in_python, native_step = engine.update_plan(_plan, *work)
    values = np.array([*map(hyper.get, job.hyper.names)], np.float32)
    try:
        if in_python:
            return _fit_from_python(engine, job, values, buffer, epochs, batch_size, device, native_step)
        return _fit_at_once(engine, job, values, buffer, epochs, batch_size)
    except ValueError as error:
        if (clearer := explain_update(error, model, job.backup, buffer)) is None:
            raise
        raise clearer from None


def _fit_at_once(
    engine: Engine, job: _Job, values: np.ndarray, buffer: Any, epochs: int, batch_size: int | None
) -> Fit:
    rollout, size = buffer.in_units(batch_size)
    rows = len(rollout.returns)
    order = buffer.shuffled_rows(epochs, rows) if size < rows else _unshuffled(epochs, rows)
    settings = optimizers.read_settings(job.optimizer)
    update = engine.step("update", _all_epochs, grad=True, noise=engine.noise, borrow=True)
    table, evaluated, learned = update(job, type(rollout), size, values, settings, order, *rollout)
    count, per_epoch = int(evaluated), -(-rows // size)
    begun = -(-count // per_epoch)
    return Fit(table[:count], (begun - 1) * per_epoch, begun, int(learned) < count)


def _plan(
    engine: Engine,
    loss: LossFunction,
    statistics: int,
    optimizer: Optimizer,
    buffer: Any,
    hyper: dict[str, Any],
    device: torch.device,
    model: Any,
    names: Sequence[str],
) -> tuple[_Job, bool, bool]:
    """The job, whether Python has to run between minibatches, and whether the optimizer has a native step."""
    method = overridden(buffer, "get", "_get_samples", "to_torch")
    problem = optimizers.why_not_recordable(optimizer)
    engine.note("minibatches", method and f"{type(buffer).__name__}.{method} is not the built-in one")
    engine.note("optimizer", problem)
    switches = () if problem else optimizers.read_switches(optimizer)
    absent = "extra_loss" if is_stock_method(model.extra_loss) else None  # and so NaN
    terms = tuple([(name, place) for place, name in enumerate(names) if name.endswith("_loss") and name != absent])
    job = _Job(loss, optimizer, statistics, HyperLayout.of(hyper), switches, engine.safeguards.backup(model), terms)
    return job, bool(method or problem) or device != CPU, not problem


@functools.lru_cache(maxsize=1)
def _unshuffled(epochs: int, rows: int) -> np.ndarray:
    """The order of one minibatch that holds every row makes no difference."""
    return np.tile(np.arange(rows), (epochs, 1))


def _evaluate(job: _Job, batch: Any, hyper: Hyper) -> Loss:
    if job.backup is not None:
        job.backup.take()
    return job.loss(batch, hyper)


def _descend(job: _Job, loss: Loss, hyper: Hyper) -> None:
    if loss.stop is not None:
        replay.stop_if(loss.stop)
    if job.backup is not None:
        require_finite(loss.total, "loss", [(name, loss.statistics[place]) for name, place in job.terms])
    clipped_backward(loss.total, job.optimizer, hyper.max_grad_norm, None if job.backup is None else "loss")


def _all_epochs(
    job: _Job, record: type, size: int, values: Tensor, settings: Tensor, order: Tensor, *columns: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A whole update as one step. `order` is [epoch, row]. Returns the statistics, and counts of losses and steps."""
    hyper, (epochs, rows) = job.hyper.unpack(values, (("padded", False),)), order.shape
    rollout, whole = record(*columns), rows - rows % size
    table = values.new_zeros((epochs * -(-rows // size), job.statistics))
    evaluated, learned = order.new_zeros(1), order.new_zeros(())

    def minibatch(_: None, chosen: Tensor) -> tuple[None, None]:
        loss = _evaluate(job, as_minibatch(map_leaves(lambda column: column.index_select(0, chosen), rollout)), hyper)
        table.index_copy_(0, evaluated, loss.statistics.detach().to(table.dtype)[None])
        evaluated.add_(1)
        _descend(job, loss, hyper)
        optimizers.step(job.optimizer, settings, job.switches)
        learned.add_(1)
        return None, None

    def epoch(_: None, shuffled: Tensor) -> tuple[None, None]:
        replay.scan(minibatch, None, shuffled[:whole].view(-1, size))
        return minibatch(None, shuffled[whole:]) if whole < rows else (None, None)

    replay.scan(epoch, None, order)
    return table, evaluated[0], learned


def _one_minibatch(
    job: _Job, values: Tensor, settings: Tensor | None, batch: Any, padded: bool
) -> tuple[Tensor, Tensor]:
    """Returns the statistics, and whether there is a gradient. Without `settings` the caller steps the optimizer."""
    hyper, statistics = job.hyper.unpack(values, (("padded", padded),)), values.new_zeros(job.statistics)

    def attempt(_: Tensor, succeeded: Tensor) -> tuple[Tensor, None]:
        loss = _evaluate(job, batch, hyper)
        statistics.copy_(loss.statistics.detach())
        _descend(job, loss, hyper)
        if settings is not None:
            optimizers.step(job.optimizer, settings, job.switches)
        return succeeded, None

    return statistics, replay.scan(attempt, values.new_zeros(()), values.new_ones(1))[0]


def _fit_from_python(
    engine: Engine,
    job: _Job,
    values: np.ndarray,
    buffer: Any,
    epochs: int,
    batch_size: int | None,
    device: torch.device,
    native_step: bool,
) -> Fit:
    """One step for each minibatch, with the user's buffer or optimizer running between them."""
    replay.unseal()
    update = engine.step("update", _one_minibatch, grad=True, noise=engine.noise)
    table: list[np.ndarray] = []
    last_epoch = 0
    for epoch in range(epochs):
        last_epoch = len(table)
        for batch in buffer.get(batch_size):
            settings = optimizers.read_settings(job.optimizer) if native_step else None
            if getattr(buffer, "action_masks", None) is not None and not hasattr(batch, "action_masks"):
                raise TypeError(
                    f"The rollout was collected with action masks, which {type(buffer).__name__}'s minibatches "
                    "leave out. Have it return MaskableRolloutBufferSamples."
                )
            padded = hasattr(batch, "lstm_states") and not batch.mask.all()
            run = functools.partial(update.eagerly, "the buffer pads its minibatches") if padded else update
            statistics, learned = run(job, values, settings, batch, padded, device=device)
            table.append(statistics)
            if not learned:
                return Fit(np.array(table), last_epoch, epoch + 1, True)
            if not native_step:
                job.optimizer.step()
    return Fit(np.array(table).reshape(-1, job.statistics), last_epoch, epochs, False)
