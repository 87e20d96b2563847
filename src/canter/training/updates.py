"""Gradient steps on batches from a replay buffer, for any algorithm. Each is one program, sampling included."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from canter import replay
from canter.data.samples import Transitions
from canter.ops import optimizers
from canter.ops.gradients import clipped_backward, require_finite
from canter.ops.optimizers import Switches
from canter.training.device_feed import DeviceFeed
from canter.training.hyper import Hyper, HyperLayout
from canter.training.off_policy_engine import OffPolicyEngine
from canter.training.safeguards import Backup, explain_update


class Outcome(NamedTuple):
    statistics: dict[str, Tensor]
    """Single numbers, logged as `train/` and their names."""
    errors: Tensor | None = None
    """Each sample's new priority, [batch]. Needed only where the batch has `indices`."""


class Descent:
    """`descend(loss, optimizer)` takes one step of that optimizer. No other parameter gets a gradient.

    If the loss or its gradient is not finite, it raises `BadLossError` in place of that, calling the loss by `name`.
    """

    def __init__(self, job: "_Job", settings: tuple[Tensor, ...]) -> None:
        self._optimizers, self._switches, self._settings = job.optimizers, job.switches, settings
        self._checks = job.backup is not None

    def __call__(
        self, loss: Tensor, optimizer: Optimizer, max_grad_norm: Tensor | None = None, *, name: str = "loss"
    ) -> None:
        if optimizer not in self._optimizers:
            raise ValueError(f"This {type(optimizer).__name__} is not among the model's `_optimizers()`.")
        number = self._optimizers.index(optimizer)
        if self._checks:
            require_finite(loss, name)
        clipped_backward(loss, optimizer, max_grad_norm, name if self._checks else None)
        if self._switches:
            optimizers.step(optimizer, self._settings[number].view(-1, optimizers.SETTINGS), self._switches[number])
        else:
            optimizer.step()


UpdateFunction = Callable[[Transitions, Hyper, Descent], Outcome]
Turn = tuple[tuple[str, Any], ...]
"""Switches that differ from one gradient step to the next, as (name, value)."""


@dataclass(unsafe_hash=True, slots=True)  # it never changes, but a frozen one takes several times as long to make
class _Job:
    """What is constant in a program."""

    update: UpdateFunction
    hyper: HyperLayout
    optimizers: tuple[Optimizer, ...]
    switches: tuple[tuple[Switches, ...], ...]
    """For each optimizer; empty unless all can be recorded."""
    sampler: Any
    """None if Python samples."""
    backup: Backup | None
    """None if losses are not checked."""
    batch_size: int
    turn: Turn


def _gradient_step(job: _Job, numbers: Tensor, batch: Transitions | None = None) -> tuple[Any, ...]:
    """`numbers` holds the hyperparameters, each optimizer's settings and the sampler's state: one input is quickest."""
    sizes = [len(job.hyper.names), *(len(groups) * optimizers.SETTINGS for groups in job.switches)]
    values, *settings, state = numbers.split([*sizes, len(numbers) - sum(sizes)])
    hyper = job.hyper.unpack(values.float(), job.turn)
    if job.backup is not None:
        job.backup.take()
    if batch is None:
        batch = job.sampler.sample(state, job.batch_size)
    if batch.discounts is None:
        batch = batch._replace(discounts=hyper.gamma)
    statistics, errors = job.update(batch, hyper, Descent(job, tuple(settings)))
    with torch.no_grad():
        keys = " ".join([f"train/{name}" for name in statistics])
        report = keys, torch.stack([value.float().reshape(()) for value in statistics.values()])
        if batch.indices is None:
            return *report, None
        if errors is None or errors.numel() != len(batch.indices):
            raise ValueError(f"Prioritised replay needs a new priority for each of {len(batch.indices)} samples.")
        if job.sampler is None:
            return *report, errors.flatten()
        job.sampler.update_priorities(state, batch.indices, errors.flatten())
    return *report, None


Report = tuple[str, np.ndarray]
"""The keys of one gradient step's statistics, with spaces between them, and their values."""


class Updater:
    """Runs gradient steps for as long as no user code has had the chance to change what they consist of."""

    def __init__(
        self,
        engine: OffPolicyEngine,
        update: UpdateFunction,
        hyper: dict[str, Any],
        stepped: list[Optimizer],
        buffer: Any,
        normalizer: Any,
        model: Any,
    ) -> None:
        self._model, self._backup = model, engine.safeguards.backup(model)
        self._buffer, self._normalizer, self.optimizers = buffer, normalizer, stepped
        self._problem = next(filter(None, map(optimizers.why_not_recordable, stepped)), None)
        if buffer is engine.whole_buffer and buffer.grows:
            self._problem = "its batch is the whole replay buffer, which is still growing"
        self._layout = HyperLayout.of(hyper)
        switches = () if self._problem else tuple(map(optimizers.read_switches, stepped))
        sampler = buffer.sampler() if normalizer is None else "VecNormalize scales each batch"
        sampler = engine.sampler_for(model.device, sampler, buffer)
        self._feed = sampler if type(sampler) is DeviceFeed else None
        reason = sampler if type(sampler) is str else None
        engine.note("sampling", reason)
        if sampler is not engine.sampler and not (reason and type(engine.sampler) is str):
            engine.forget("update")  # whose programs would keep the old arrays alive
        engine.sampler = sampler
        self._constants = update, self._layout, tuple(stepped), switches, None if reason else sampler, self._backup
        self._step = engine.step("update", _gradient_step, grad=True, noise=engine.noise, borrow=True)
        self._jobs: dict[tuple[int, Turn, Any], tuple[_Job, replay.Shortcut]] = {}
        self.set_numbers(hyper)

    def set_numbers(self, hyper: dict[str, Any]) -> None:
        """Takes the present hyperparameters, and reads the optimizers' settings."""
        settings = () if self._problem else map(optimizers.read_settings, self.optimizers)
        self._numbers = np.concatenate(([hyper[name] for name in self._layout.names], *settings), axis=None)
        self._state_place: np.ndarray | None = None
        """The end of `_numbers`, once that has room for the sampler's state."""

    def _job(self, batch_size: int, turn: Turn, resident: Any) -> tuple[_Job, replay.Shortcut]:
        job = _Job(*self._constants, batch_size, turn)
        if self._feed:
            job.sampler = resident
        return job, replay.Shortcut(self._step, job)

    def step(self, batch_size: int, turn: Turn, device: torch.device) -> Report:
        """Takes one gradient step."""
        key = batch_size, turn, self._feed and self._feed.resident_sampler()
        job, shortcut = self._jobs.get(key) or self._jobs.setdefault(key, self._job(*key))
        numbers, batch, buffer = self._numbers, None, self._buffer
        try:
            if job.sampler is None and self._feed:
                batch = self._feed.sample(batch_size)
                numbers = numbers if self._state_place is None else numbers[: -len(self._state_place)]
            elif job.sampler is None:
                batch = as_transitions(buffer.checked(buffer.sample(batch_size, env=self._normalizer)))
            elif self._state_place is None:
                self._numbers = np.concatenate((numbers, buffer.sampler_state()))
                numbers, self._state_place = self._numbers, self._numbers[len(numbers) :]
            else:
                self._state_place[...] = buffer.sampler_state()
            if self._problem:
                keys, statistics, errors = self._step.eagerly(self._problem, job, numbers, batch, device=device)
            elif batch is None:
                keys, statistics, errors = shortcut(numbers, device)
            else:
                keys, statistics, errors = self._step(job, numbers, batch, device=device)
        except ValueError as error:
            if (clearer := explain_update(error, self._model, self._backup, buffer)) is None:
                raise
            self._model._n_updates -= 1  # which counted this step beforehand
            raise clearer from None
        if batch is not None and batch.indices is not None:
            buffer.update_priorities(batch.indices, errors)
        return keys, statistics


def means_of(reports: list[Report]) -> Iterable[tuple[str, float]]:
    """Each key, with its mean over the steps that reported it."""
    if len(reports) == 1:
        return zip(reports[0][0].split(), reports[0][1].tolist())
    columns: dict[str, list[float]] = {}
    for keys, values in reports:
        for key, value in zip(keys.split(), values.tolist()):
            columns.setdefault(key, []).append(value)
    return [(key, sum(column) / len(column)) for key, column in columns.items()]


def as_transitions(samples: Any) -> Transitions:
    """A user's buffer may return a record of its own."""
    if type(samples) is Transitions:
        return samples
    return Transitions._make(
        [
            *(getattr(samples, name) for name in Transitions._fields[:5]),
            getattr(samples, "discounts", None),
            *[None] * 4,
        ]
    )
