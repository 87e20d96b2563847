"""Gradient steps on the cloning loss, many minibatches to a native call."""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Adam

from canter import replay
from canter.envs.normalize import scaling_layers
from canter.envs.normalize_variants import tracked
from canter.envs.structure import leaf_at
from canter.ops import optimizers
from canter.ops.gradients import clipped_backward, require_finite
from canter.replay.tree import leaves_of, map_leaves
from canter.training.autograd_modes import able_to_train
from canter.training.cloning.examples import PAST_THE_END, Examples
from canter.training.cloning.losses import Part, cloning_loss, parts_of

LONGEST_RUN, _MOST_GATHERED_BYTES = 128, 1 << 22
_OPTIMIZERS: weakref.WeakKeyDictionary[Any, dict[str, Adam]] = weakref.WeakKeyDictionary()
"""By engine and step. Programs are bound to an optimizer, so with a new one each call of `pretrain` would record."""


@dataclass(frozen=True)
class _Job:
    """What is constant in a program."""

    policy: Any
    parts: tuple[Part, ...]
    memory: tuple[tuple[int, ...], ...]
    """The shape of each part of a minibatch's state."""
    optimizer: Adam
    switches: tuple[optimizers.Switches, ...]


class Cloner:
    """Trains a model's policy with an Adam of its own. The model's optimizers and gradients are left as they are.

    :param name: of its piece in the back end's report.
    :param size: how many windows a minibatch has.
    :param longest_run: the most minibatches in a native call. Each call gathers this many, however few are used.
    """

    def __init__(self, model: Any, name: str, size: int, longest_run: int = LONGEST_RUN, eps: float = 1e-8) -> None:
        self.model, self.size, self._name, self._longest_run = model, size, name, min(longest_run, LONGEST_RUN)
        self.optimizer = _blank_optimizer(model, name)
        self.optimizer.param_groups[0]["eps"] = eps
        policy, switches = model.policy, optimizers.read_switches(self.optimizer)
        memory = tuple(tuple(part.shape) for part in policy.initial_state(size)) if policy.is_recurrent else ()
        self._job = _Job(policy, parts_of(policy), memory, self.optimizer, switches)

    def fit(self, examples: Examples, order: np.ndarray, rate: float) -> float:
        """Learns from the windows in `order`, a minibatch after another. Returns the mean loss of a decision."""
        engine, self.optimizer.param_groups[0]["lr"] = self.model._runtime, float(rate)
        if problem := optimizers.why_not_recordable(self.optimizer):  # such as a hook on every optimizer
            engine.allow_fallback(self._name, problem)
        step = engine.step(self._name, _learn, grad=True, noise=engine.noise, borrow=True)
        run = (lambda *given, **device: step.eagerly(problem, *given, **device)) if problem else step
        with able_to_train(self._job.policy), _in_mode(self._job.policy, True), _gradients_kept(self.optimizer):
            return self._mean_loss(run, examples, order, optimizers.read_settings(self.optimizer))

    def score(self, examples: Examples, order: np.ndarray) -> float:
        """The same mean, of the policy as it acts, and without learning."""
        engine = self.model._runtime
        step = engine.step(f"{self._name} validation", _judge, noise=engine.noise, borrow=True)
        with _in_mode(self._job.policy, False):
            return self._mean_loss(step, examples, order)

    def _mean_loss(self, step: Callable[..., Any], examples: Examples, order: np.ndarray, *more: Any) -> float:
        """One program serves any number of windows: it takes a run of minibatches, and is told how many count."""
        replay.unseal()
        columns, normalizer = examples[:3], normalizer_of(self.model)
        row_bytes = sum(column[0].nbytes for column in leaves_of(columns) if column is not None)
        batch_bytes = row_bytes * self.size * examples.windows.shape[1]
        length = min(max(_MOST_GATHERED_BYTES // batch_bytes, 1), self._longest_run)
        total = decisions = 0.0
        for first in range(0, len(order), length * self.size):
            chosen = order[first : first + length * self.size]
            # Spare rows repeat real ones, so that they are valid and do not skew a batch's statistics.
            windows = examples.windows[order.take(np.arange(first, first + length * self.size), mode="wrap")]
            weights = (windows != PAST_THE_END).astype(np.float32)
            weights[len(chosen) :] = 0
            rows = np.where(windows != PAST_THE_END, windows, windows[:, :1]).reshape(length, -1)
            obs, targets, masks = map_leaves(functools.partial(_rows_of, rows), columns)
            run = obs if normalizer is None else normalizer.normalize_obs(obs), targets, masks
            count, weights = np.array(-(-len(chosen) // self.size)), weights.reshape(length, -1)
            total += float(step(self._job, *more, count, *run, weights, device=self.model.device))
            decisions += float(weights.sum())
        return total / decisions

    def state(self) -> dict[str, Any]:
        """Adam's moments, by the names of their parameters."""
        named = self._job.policy.named_parameters()
        return {name: dict(state) for name, parameter in named if (state := self.optimizer.state.get(parameter))}

    def restore(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        _zero_state(self.optimizer)
        parameters = dict(self._job.policy.named_parameters())
        for name, moments in saved.items():
            parameter = parameters[name]
            state = self.optimizer.state[parameter]
            for key in ("step", "exp_avg", "exp_avg_sq"):
                blank = torch.zeros(()) if key == "step" else torch.zeros_like(parameter)
                if moments[key].shape != blank.shape:
                    raise ValueError(f"the {key} of {name} has another shape")
                state.setdefault(key, blank).copy_(moments[key])


def normalizer_of(model: Any) -> Any:
    """The `VecNormalize` that scales what the model observes, if one does."""
    normalizer = model.normalization
    if normalizer is None or not normalizer.norm_obs:
        return None
    if model.env is not None and len(scaling_layers(model.env)) > 1:
        raise ValueError("Demonstrations cannot be scaled as two VecNormalize wrappers scale observations. Use one.")
    for path, statistics in tracked(normalizer):
        try:
            fits = leaf_at(model.observation_space, path).shape == statistics.mean.shape
        except (LookupError, TypeError):
            fits = False
        if not fits:
            raise ValueError(
                "A wrapper changes observations after VecNormalize has scaled them, so demonstrations cannot be scaled "
                "in the same way. Make VecNormalize the outer wrapper."
            )
    return normalizer


def _rows_of(rows: np.ndarray, column: np.ndarray | None) -> np.ndarray | None:
    return None if column is None else column.take(rows, 0)


def _blank_optimizer(model: Any, name: str) -> Adam:
    known, parameters = _OPTIMIZERS.setdefault(model._runtime, {}), list(model.policy.parameters())
    if name in known and [*map(id, known[name].param_groups[0]["params"])] == [*map(id, parameters)]:
        _zero_state(known[name])
    else:
        known[name] = Adam(parameters)
    return known[name]


def _zero_state(optimizer: Adam) -> None:
    for state in optimizer.state.values():
        for tensor in state.values():
            tensor.zero_()


@contextlib.contextmanager
def _in_mode(policy: Any, trains: bool) -> Iterator[None]:
    was_training = policy.training
    policy.set_training_mode(trains)
    if trains and hasattr(getattr(policy, "actor", None), "set_bn_training_mode"):
        policy.actor.set_bn_training_mode(True)  # as CrossQ will train it, or its first updates would undo the cloning
    try:
        yield
    finally:
        policy.set_training_mode(was_training)


@contextlib.contextmanager
def _gradients_kept(optimizer: Adam) -> Iterator[None]:
    kept = [(parameter, parameter.grad) for parameter in optimizer.param_groups[0]["params"]]
    try:
        yield
    finally:
        for parameter, gradient in kept:
            parameter.grad = gradient


def _over_run(job: _Job, count: Tensor, run: tuple[Any, ...], descend: Callable[[Tensor], None] | None) -> Tensor:
    """The summed loss of the first `count` minibatches of `run`."""
    done, total = count.new_zeros(()), run[-1].new_zeros(())

    def minibatch(_: None, batch: tuple[Any, ...]) -> tuple[None, None]:
        replay.stop_if(done >= count)
        obs, targets, masks, weights = batch
        blank = tuple([weights.new_zeros(shape) for shape in job.memory])
        loss = (cloning_loss(job.policy, job.parts, obs, targets, masks, blank) * weights).sum()
        if descend is not None:
            descend(loss / len(weights))
        total.add_(loss.detach())
        done.add_(1)
        return None, None

    replay.scan(minibatch, None, run)
    return total


def _learn(job: _Job, settings: Tensor, count: Tensor, *run: Any) -> Tensor:
    def descend(loss: Tensor) -> None:
        require_finite(loss, "cloning loss")
        clipped_backward(loss, job.optimizer, None, "cloning loss")
        optimizers.step(job.optimizer, settings, job.switches)

    return _over_run(job, count, run, descend)


def _judge(job: _Job, count: Tensor, *run: Any) -> Tensor:
    return _over_run(job, count, run, None)
