"""Callbacks that run between two iterations, every so many steps, and cost nothing in between."""

import contextlib
import copy
import math
import random
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from canter import replay
from canter.store.state import global_generators_kept
from canter.training.callbacks import BaseCallback, CallbackList
from canter.training.callbacks.base import Locals
from canter.training.hyper import check_interval


class Interlude(BaseCallback):
    """Subclass this, define `_on_interlude`, and pass it to `learn` as a callback, alone or in a list.

    It is called after the first update that ends at or past each multiple of `every`, before any checkpoint of that
    step. It sees no single steps and no rollouts, so training runs as fast as without it. Whatever it draws from the
    global generators or the model's own comes from streams apart, so training also runs to the same result.

    :param every: steps between calls, counted over all environments; None for no regular calls.
    :param at_start: call it before the first step too.
    :param at_end: call it after the last update too, unless it is due then anyway, or training was stopped.
    """

    _reads_locals = False

    def __init__(self, every: int | None, *, at_start: bool = False, at_end: bool = False, verbose: int = 0) -> None:
        super().__init__(verbose)
        self.every = None if every is None else check_interval("every", every)
        self.at_start, self.at_end = at_start, at_end
        self.due_step = math.inf
        self.has_stopped = False
        """Whether it has ended training. A run that is resumed from there stays ended."""

    def on_training_start(self, locals_: Locals, globals_: dict[str, Any]) -> None:
        step = self.model.num_timesteps
        self.due_step, self.has_stopped = step if self.at_start else self._due_after(step), False
        super().on_training_start(locals_, globals_)

    def is_due(self) -> bool:
        return self.model.num_timesteps >= self.due_step

    def on_interlude(self) -> None:
        self.n_calls += 1
        self.num_timesteps = self.model.num_timesteps
        self.due_step = self._due_after(self.num_timesteps)
        with drawing_apart(self.model):
            answer = self._on_interlude()
        self.has_stopped = answer is not None and not answer

    def on_checkpoint(self, path: Path) -> None:
        with drawing_apart(self.model):
            self._on_checkpoint(path)

    def _due_after(self, step: int) -> float:
        due = math.inf if self.every is None else (step // self.every + 1) * self.every
        last_step = self.model._total_timesteps
        return min(due, last_step) if self.at_end and step < last_step else due

    def _on_interlude(self) -> bool | None:
        """Return False to stop training."""
        return True

    def _on_checkpoint(self, path: Path) -> None:
        """Runs once the checkpoint at `path` is whole on the disk, also when a signal is about to end the process."""

    def _on_step(self) -> bool:
        raise TypeError(
            f"{type(self).__name__} runs between iterations, so no other callback can step it. "
            "Pass it to `learn` itself, alone or in a list."
        )


class Interludes:
    """Those of one call of `learn`. `others` is the callback without them, which is the one that sees steps."""

    def __init__(self, model: Any, callback: Any) -> None:
        self.model, self.members = model, interludes_in(callback)
        self.others = _without_interludes(callback)

    def take_turn(self) -> bool:
        """Calls those that are due, and tells the engine when the next one is. False if one has ended training."""
        engine = self.model._runtime
        for member in self.members:
            if member.is_due():
                replay.unseal()
                member.on_interlude()
        engine.seal_expires, engine.interlude_step = 0, min((each.due_step for each in self.members), default=math.inf)
        return not any(member.has_stopped for member in self.members)


def interludes_in(callback: Any) -> list[Interlude]:
    if type(callback) is CallbackList:
        return [each for member in callback.callbacks for each in interludes_in(member)]
    return [callback] if isinstance(callback, Interlude) else []


def _without_interludes(callback: Any) -> Any:
    """A list that holds none is kept as it is, so that what its owner appends to it later still runs."""
    if not interludes_in(callback):
        return callback
    if isinstance(callback, Interlude):
        rest = CallbackList([])
        rest.init_callback(callback.model)
        return rest
    rest = copy.copy(callback)
    rest.callbacks = [_without_interludes(each) for each in callback.callbacks if not _is_only_interludes(each)]
    return rest


def _is_only_interludes(callback: Any) -> bool:
    if type(callback) is CallbackList and callback.callbacks:
        return all(map(_is_only_interludes, callback.callbacks))
    return isinstance(callback, Interlude)


@contextlib.contextmanager
def drawing_apart(model: Any) -> Iterator[None]:
    """Gives the block random streams of its own, which follow from the run's and from its step count.

    Afterwards the generators that training draws from are as they were, and so is the policy's mode.
    """
    noise, sampler, mode = model._runtime.noise, model.action_space.np_random.bit_generator, model.policy.training
    kept = noise.generator.bit_generator.state, noise.coin.getstate(), sampler.state
    try:
        with global_generators_kept():
            entropy = [int(noise.generator.integers(1 << 62)), int(model.num_timesteps)]
            seeds = np.random.SeedSequence(entropy).generate_state(5).tolist()
            _seed_global_generators(*seeds[:3])
            noise.seed(seeds[3])
            sampler.state = type(sampler)(seeds[4]).state
            yield
    finally:
        noise.generator.bit_generator.state, sampler.state = kept[0], kept[2]
        noise.coin.setstate(kept[1])
        if model.policy.training != mode:
            model.policy.set_training_mode(mode)


def _seed_global_generators(for_python: int, for_numpy: int, for_torch: int) -> None:
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)
    if torch.cuda.is_initialized():  # `torch.manual_seed` would leave its seed waiting for a GPU that is not yet in use
        torch.cuda.manual_seed_all(for_torch)
