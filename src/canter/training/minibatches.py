"""Epochs of minibatch gradient steps over one rollout, for any loss."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import replay
from canter.data.rollout import as_minibatch, overridden
from canter.data.samples import PADDED_SAMPLES
from canter.ops import optimizers
from canter.ops.gradients import NORM_SLACK, clipped_backward, require_finite
from canter.replay.tree import leaves_of, map_leaves, with_leaves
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
Remainder = Literal["keep", "merge", "drop", "error"]
"""What becomes of a last minibatch that is short. "merge" joins it to the one before."""
_LONGEST_RUN, _MOST_GATHERED_BYTES = 16, 1 << 22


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
    remainder: Remainder
    norm_slack: float
    shared: bool
    """Whether gradients are averaged over several ranks."""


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
    *,
    remainder: Remainder = "keep",
    norm_slack: float = NORM_SLACK,
    between_epochs: Callable[[np.ndarray], bool] | None = None,
) -> Fit:
    """Descends `loss`, which reports this many `statistics`. Gradients are clipped to `hyper["max_grad_norm"]`.

    A minibatch whose loss or gradient is not finite raises `BadLossError`, which goes by the statistics' `names`.

    :param between_epochs: gets the last minibatch's statistics, may change the buffer, and says whether to go on.
    """
    work = engine, loss, statistics, optimizer, buffer, hyper, device, model, names, remainder, norm_slack
    job, in_python, native_step = engine.update_plan(_plan, *work)
    values = np.array([*map(hyper.get, job.hyper.names)], np.float32)
    run, more = (_fit_from_python, (device, native_step)) if in_python else (_fit_at_once, (device,))
    if job.shared:
        run = functools.partial(_fit_together, run)
        manner = {"n_epochs": epochs, "batch_size": batch_size, "minibatch_remainder": remainder}
        engine.team.agree_on_update(optimizer, buffer, **hyper | manner)
    try:
        if between_epochs is None:
            return run(engine, job, values, buffer, epochs, batch_size, *more)
        return _fit_by_epoch(lambda: run(engine, job, values, buffer, 1, batch_size, *more), epochs, between_epochs)
    except ValueError as error:
        if (clearer := explain_update(error, model, job.backup, buffer)) is None:
            raise
        raise clearer from None


def _fit_together(run: Callable[..., Fit], engine: Engine, *work: Any) -> Fit:
    result = run(engine, *work)
    return result._replace(statistics=engine.team.mean_of(result.statistics))


def check_remainder(rows: int, size: int, units: str = "steps") -> None:
    if rows > size and rows % size:
        raise ValueError(
            f"A rollout has {rows} {units}, and minibatches of {size} leave {rows % size} over, which "
            'minibatch_remainder="error" refuses. Change n_steps or batch_size, or choose "keep", "merge" or "drop".'
        )


def _fit_by_epoch(one_epoch: Callable[[], Fit], epochs: int, between: Callable[[np.ndarray], bool]) -> Fit:
    parts = [one_epoch()]
    while len(parts) < epochs and not parts[-1].stopped and between(parts[-1].statistics[-1]):
        parts.append(one_epoch())
    table = np.concatenate([part.statistics for part in parts])
    return Fit(table, len(table) - len(parts[-1].statistics), len(parts), parts[-1].stopped)


def _split(rows: int, size: int, remainder: Remainder) -> tuple[int, int]:
    """How many minibatches have `size` rows, and how many rows are in a last one of another size."""
    count, rest = divmod(rows, size)
    if rest and remainder == "merge":
        return count - 1, size + rest
    return count, 0 if remainder == "drop" else rest


def _fit_at_once(
    engine: Engine,
    job: _Job,
    values: np.ndarray,
    buffer: Any,
    epochs: int,
    batch_size: int | None,
    device: torch.device,
) -> Fit:
    rollout, size = buffer.in_units(batch_size)
    rows = len(rollout.returns)
    if buffer.size_varies and job.remainder == "drop":
        return _fit_in_runs(engine, job, values, rollout, size, buffer.shuffled_rows(epochs, rows), device)
    if job.remainder == "error":
        check_remainder(rows, size, "sequences" if hasattr(rollout, "lstm_states") else "steps")
    order = buffer.shuffled_rows(epochs, rows) if size < rows else _unshuffled(epochs, rows)
    settings = optimizers.read_settings(job.optimizer)
    update = engine.step("update", _all_epochs, grad=True, noise=engine.noise, borrow=True)
    table, evaluated, learned = update(job, type(rollout), size, values, settings, order, *rollout, device=device)
    count, per_epoch = int(evaluated), len(table) // epochs
    begun = -(-count // per_epoch)
    return Fit(table[:count], (begun - 1) * per_epoch, begun, int(learned) < count)


def _fit_in_runs(
    engine: Engine, job: _Job, values: np.ndarray, rollout: Any, size: int, order: np.ndarray, device: torch.device
) -> Fit:
    """One program for any number of rows: it takes a run of minibatches, and is told how many of those count."""
    per_epoch = order.shape[1] // size
    chosen = order[:, : per_epoch * size].reshape(-1, size)
    minibatch_bytes = size * sum(column[0].nbytes for column in leaves_of(rollout))
    length = min(max(_MOST_GATHERED_BYTES // minibatch_bytes, 1), _LONGEST_RUN)
    settings = optimizers.read_settings(job.optimizer)
    update = engine.step("update", _run_of_minibatches, grad=True, noise=engine.noise, borrow=True)
    tables, stopped = [], False
    for first in range(0, len(chosen), length):
        rows, count = chosen.take(range(first, first + length), 0, mode="clip"), min(length, len(chosen) - first)
        run = map_leaves(functools.partial(np.take, indices=rows, axis=0), rollout)
        table, evaluated, learned = update(job, type(rollout), values, settings, np.array(count), *run, device=device)
        tables.append(table[: int(evaluated)])
        if stopped := int(learned) < count:
            break
    begun = -(-sum(map(len, tables)) // per_epoch)
    return Fit(np.concatenate(tables), (begun - 1) * per_epoch, begun, stopped)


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
    remainder: Remainder,
    norm_slack: float,
) -> tuple[_Job, bool, bool]:
    """The job, whether Python has to run between minibatches, and whether the optimizer has a native step."""
    method = overridden(buffer, "get", "_get_samples", "to_torch")
    problem = optimizers.why_not_recordable(optimizer)
    engine.note("minibatches", method and f"{type(buffer).__name__}.{method} is not the built-in one")
    engine.note("optimizer", problem)
    switches = () if problem else optimizers.read_switches(optimizer)
    absent = "extra_loss" if is_stock_method(model.extra_loss) else None  # and so NaN
    terms = tuple([(name, place) for place, name in enumerate(names) if name.endswith("_loss") and name != absent])
    backup = engine.safeguards.backup(model)
    manner = remainder, norm_slack, engine.team is not None
    job = _Job(loss, optimizer, statistics, HyperLayout.of(hyper), switches, backup, terms, *manner)
    return job, bool(method or problem), not problem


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
    name = None if job.backup is None else "loss"
    clipped_backward(loss.total, job.optimizer, hyper.max_grad_norm, name, job.norm_slack, job.shared)


def _learn_from(
    job: _Job, units: Any, hyper: Hyper, settings: Tensor, table: Tensor, evaluated: Tensor, learned: Tensor
) -> None:
    loss = _evaluate(job, as_minibatch(units), hyper)
    table.index_copy_(0, evaluated, loss.statistics.detach().to(table.dtype)[None])
    evaluated.add_(1)
    _descend(job, loss, hyper)
    optimizers.step(job.optimizer, settings, job.switches)
    learned.add_(1)


def _run_of_minibatches(
    job: _Job, record: type, values: Tensor, settings: Tensor, count: Tensor, *columns: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Learns from the first `count` of `columns`, which are [minibatch, row, ...]. Returns what `_all_epochs` does."""
    hyper, run = job.hyper.unpack(values, (("padded", False),)), record(*columns)
    table = values.new_zeros((len(run.returns), job.statistics))
    evaluated, learned = count.new_zeros(1), count.new_zeros(())

    def minibatch(_: None, units: Any) -> tuple[None, None]:
        replay.stop_if(learned >= count)
        _learn_from(job, units, hyper, settings, table, evaluated, learned)
        return None, None

    replay.scan(minibatch, None, run)
    return table, evaluated[0], learned


def _all_epochs(
    job: _Job, record: type, size: int, values: Tensor, settings: Tensor, order: Tensor, *columns: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """A whole update as one step. `order` is [epoch, row]. Returns the statistics, and counts of losses and steps."""
    hyper, (epochs, rows) = job.hyper.unpack(values, (("padded", False),)), order.shape
    rollout, (count, last) = record(*columns), _split(rows, size, job.remainder)
    table = values.new_zeros((epochs * (count + (last > 0)), job.statistics))
    evaluated, learned = order.new_zeros(1), order.new_zeros(())

    def minibatch(_: None, chosen: Tensor) -> tuple[None, None]:
        units = map_leaves(lambda column: column.index_select(0, chosen), rollout)
        _learn_from(job, units, hyper, settings, table, evaluated, learned)
        return None, None

    def epoch(_: None, shuffled: Tensor) -> tuple[None, None]:
        if count:
            replay.scan(minibatch, None, shuffled[: count * size].view(-1, size))
        return minibatch(None, shuffled[count * size :]) if last else (None, None)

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
        for batch in _evened(buffer.get(batch_size), job.remainder):
            settings = optimizers.read_settings(job.optimizer) if native_step else None
            if getattr(buffer, "action_masks", None) is not None and not hasattr(batch, "action_masks"):
                raise TypeError(
                    f"The rollout was collected with action masks, which {type(buffer).__name__}'s minibatches "
                    "leave out. Have it return MaskableRolloutBufferSamples."
                )
            padded = _has_rows_to_remove(batch)
            run = functools.partial(update.eagerly, "the buffer pads its minibatches") if padded else update
            statistics, learned = run(job, values, settings, batch, padded, device=device)
            table.append(statistics)
            if not learned:
                return Fit(np.array(table), last_epoch, epoch + 1, True)
            if not native_step:
                job.optimizer.step()
    return Fit(np.array(table).reshape(-1, job.statistics), last_epoch, epochs, False)


def _has_rows_to_remove(batch: Any) -> bool:
    return hasattr(batch, "lstm_states") and not isinstance(batch, PADDED_SAMPLES) and not batch.mask.all()


def _evened(batches: Iterable[Any], remainder: Remainder) -> Iterable[Any]:
    """An epoch of any buffer's minibatches, with a short last one dealt with."""
    if remainder == "keep":
        return batches
    batches = list(batches)
    if any(map(_has_rows_to_remove, batches)):
        raise ValueError(f'The buffer pads its minibatches, so minibatch_remainder must be "keep", not {remainder!r}.')
    sizes = [len(batch.returns) for batch in batches]
    if len(sizes) < 2 or sizes[-1] >= sizes[-2]:
        return batches
    if remainder == "error":
        check_remainder(sum(sizes), sizes[-2])
    return batches[:-1] if remainder == "drop" else [*batches[:-2], _joined(*batches[-2:])]


def _joined(first: Any, second: Any) -> Any:
    states = {id(part) for part in leaves_of(getattr(first, "lstm_states", ()))}  # which are [layers, sequence, ...]
    pairs = zip(leaves_of(first), leaves_of(second))
    return with_leaves(first, [None if a is None else torch.cat([a, b], int(id(a) in states)) for a, b in pairs])
