"""Cloning beside reinforcement learning, at a rate that fades."""

from pathlib import Path
from typing import Any

import numpy as np

from canter.demonstrations import Demonstrations
from canter.store.state import capture_attributes, restore_attributes
from canter.training.cloning.cloner import Cloner, normalizer_of
from canter.training.cloning.examples import examples_of
from canter.training.cloning.pretraining import check_number, layout, read_for
from canter.training.hyper import check_count, check_interval
from canter.training.interludes import Interlude
from canter.training.resume import ResumeError

_OFF_POLICY_INTERVAL = 16
"""Steps. In some hundreds, an actor that follows an untrained critic has lost all that it cloned."""


class Rehearsal:
    """Some epochs over demonstrations, as ML-Agents' `behavioral_cloning` takes after each update.

    :param size: of a minibatch, in windows of `length` decisions.
    :param samples: the most decisions in an epoch; 0 for no limit. Those beyond whole minibatches are left out.
    """

    def __init__(
        self, model: Any, dataset: Demonstrations, size: int, length: int, epochs: int, samples: int, masked: bool
    ) -> None:
        self._examples, self._epochs = examples_of(model.policy, dataset, length, masked), epochs
        windows = len(self._examples.windows)
        used = min(windows, max(samples // length, 1)) if samples else windows
        size = min(size, used)
        self._used = used - used % size
        self.cloner = Cloner(model, "cloning", size, longest_run=epochs * (used // size))

    def run(self, rate: float, times: int = 1) -> float:
        """Returns the mean loss."""
        draw, windows = self.cloner.model._runtime.noise.generator.choice, len(self._examples.windows)
        orders = (np.concatenate([draw(windows, self._used, False) for _ in range(self._epochs)]) for _ in range(times))
        return sum(self.cloner.fit(self._examples, order, rate) for order in orders) / times


def faded(rate: float, step: float, steps: float) -> float:
    """Falls in a straight line to 0 at `steps`, or never if that is 0."""
    return rate * max(1 - step / steps, 0.0) if steps else rate


class BehavioralCloning(Interlude):
    """A callback that has any algorithm clone demonstrations between its updates, with an Adam of its own.

    :param dataset: whatever `canter.demonstrations.as_demonstrations` takes.
    :param strength: Adam's first rate, as a multiple of the model's first learning rate.
    :param steps: the value of `num_timesteps` at which the rate has fallen to 0. By default that is the end of the
        call of `learn`, and with 0 it never falls.
    :param n_epochs: over the demonstrations, each time.
    :param samples_per_update: the most decisions in one of those epochs, where 0 is all. By default it is all, or for
        an off-policy model a minibatch for each of `every` steps.
    :param every: steps between two times. By default that is after each update, or for an off-policy model 16.
    :param batch_size: and `sequence_length` are as in `pretrain`.
    """

    _not_state = ("_source", "_rehearsal", "_digest")

    def __init__(
        self,
        dataset: Any,
        strength: float = 1.0,
        steps: int | None = None,
        *,
        n_epochs: int = 3,
        samples_per_update: int | None = None,
        batch_size: int | None = None,
        sequence_length: int | None = None,
        every: int | None = None,
    ) -> None:
        super().__init__(1 if every is None else every, at_end=True)
        self.strength, self.n_epochs = check_number("strength", strength), check_count("n_epochs", n_epochs)
        self.steps = None if steps is None else check_number("steps", steps)
        self.samples_per_update = samples_per_update and check_interval("samples_per_update", samples_per_update)
        self.batch_size, self.sequence_length = batch_size, sequence_length
        self._source, self._chooses_interval = dataset, every is None
        self._rehearsal: Any = None

    def _init_callback(self) -> None:
        model, is_off_policy = self.model, hasattr(self.model, "replay_buffer")
        if self._chooses_interval:
            self.every = _OFF_POLICY_INTERVAL if is_off_policy else 1
        dataset = read_for(model, self._source)
        size, length = layout(model.policy, dataset, self.batch_size, self.sequence_length)
        normalizer_of(model)
        masked = getattr(model, "use_masking", False)
        if (samples := self.samples_per_update) is None:
            samples = (self.every or 1) * size * length if is_off_policy else 0
        self._rehearsal = Rehearsal(model, dataset, size, length, self.n_epochs, samples, masked)
        self._digest = dataset.digest()

    def _on_interlude(self) -> None:
        model = self.model
        steps = model._total_timesteps if self.steps is None else self.steps
        rate = faded(self.strength * model.lr_schedule(1.0), model.num_timesteps, steps)
        self.logger.record("train/cloning_rate", rate)
        if rate > 0:
            self.logger.record("train/cloning_loss", self._rehearsal.run(rate))

    def _capture_state(self, folder: Path) -> dict[str, Any]:
        attributes = capture_attributes(self, folder)
        return {"attributes": attributes, "digest": self._digest, "adam": self._rehearsal.cloner.state()}

    def _restore_state(self, state: dict[str, Any], folder: Path) -> None:
        if state["digest"] != self._digest:
            raise ResumeError(
                "The run was cloning other demonstrations than these. Put them back to go on with it, or choose "
                "another folder."
            )
        restore_attributes(self, state["attributes"], folder)
        self._rehearsal.cloner.restore(state["adam"])
