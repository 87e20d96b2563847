"""`model.pretrain`."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import nn

from canter import replay
from canter.demonstrations import Demonstrations, as_demonstrations
from canter.envs.normalize_variants import tracked
from canter.envs.structure import leaf_at
from canter.log.logger import Logger, configure_logger
from canter.ops.schedules import Schedule, value_at
from canter.replay.tree import map_leaves
from canter.store.state import global_generators_kept
from canter.training.cloning.cloner import Cloner, normalizer_of
from canter.training.cloning.examples import Examples, examples_of
from canter.training.hyper import check_count

_BATCH_SIZE, _RECURRENT_BATCH_SIZE, _LONGEST_SEQUENCE = 64, 256, 64
_VALIDATION_SPLIT = 0.1
_ROWS_AT_ONCE = 4096
"""That are scaled for a policy's normaliser."""


@dataclass
class History:
    """What `pretrain` did. Epochs count from 1, and a loss is the mean over decisions."""

    loss: list[float] = field(default_factory=list)
    """Of each epoch, as it was learned from."""
    validation_loss: list[float] = field(default_factory=list)
    validation_epochs: list[int] = field(default_factory=list)
    """After which those were measured."""
    validation_episodes: list[int] = field(default_factory=list)
    """The places in the dataset of those that were held out."""

    @property
    def best_epoch(self) -> int | None:
        """That of the lowest validation loss."""
        scored = [pair for pair in zip(self.validation_loss, self.validation_epochs) if math.isfinite(pair[0])]
        return min(scored)[1] if scored else None


def check_number(name: str, value: Any, *, positive: bool = False) -> float:
    is_number = isinstance(value, int | float | np.number) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and (value > 0 if positive else value >= 0)):
        raise ValueError(f"{name} must be a number {'above 0' if positive else 'of at least 0'}, not {value!r}.")
    return float(value)


def read_for(model: Any, dataset: Any) -> Demonstrations:
    return as_demonstrations(dataset, model.observation_space, model.action_space)


def layout(policy: Any, dataset: Demonstrations, batch_size: int | None, length: int | None) -> tuple[int, int]:
    """How many windows a minibatch has, and their length."""
    if not policy.is_recurrent:
        if length is not None:
            raise ValueError(f"sequence_length is for a policy with memory, which {type(policy).__name__} is not.")
        return check_count("batch_size", _BATCH_SIZE if batch_size is None else batch_size), 1
    rows = None if batch_size is None else check_count("batch_size", batch_size)
    if length is None:
        length = min(_LONGEST_SEQUENCE, rows or _LONGEST_SEQUENCE)
    elif check_count("sequence_length", length) > (rows or length):
        raise ValueError(f"sequence_length, {length}, must not be above batch_size, {rows}.")
    length = min(length, int(dataset.lengths.max()))
    return max((rows or _RECURRENT_BATCH_SIZE) // length, 1), length


def pretrain(
    model: Any,
    dataset: Any,
    n_epochs: int,
    learning_rate: float | Schedule,
    adam_epsilon: float,
    val_interval: int | None,
    batch_size: int | None,
    validation_split: float | None,
    keep_best: bool,
    sequence_length: int | None,
) -> History:
    """See `Pretrainable.pretrain`. All that can be refused is refused before the model is changed."""
    n_epochs, policy = check_count("n_epochs", n_epochs), model.policy
    interval = 1 if val_interval is None else check_count("val_interval", val_interval)
    if not callable(learning_rate):
        check_number("learning_rate", learning_rate, positive=True)
    dataset = read_for(model, dataset)
    size, length = layout(policy, dataset, batch_size, sequence_length)
    held_count = _held_count(dataset, validation_split)
    if not held_count and (keep_best or val_interval is not None):
        asked = "keep_best" if keep_best else "val_interval"
        raise ValueError(f"{asked} needs episodes to validate on: at least two in all, and a validation_split above 0.")
    if not any(parameter.requires_grad for parameter in policy.parameters()):
        raise ValueError("All of the policy's weights are frozen, so it cannot be pretrained.")
    cloner = Cloner(model, "pretrain", size, eps=check_number("adam_epsilon", adam_epsilon, positive=True))
    normalizer_of(model)

    noise = model._runtime.noise
    if model.seed is None:  # as in `learn`, so that seeding the process makes it repeatable
        noise.seed(torch.randint(1 << 62, (2,), device="cpu").tolist())
    shuffled, masked = noise.generator.permutation(dataset.n_episodes), getattr(model, "use_masking", False)
    history = History(validation_episodes=sorted(shuffled[:held_count].tolist()))
    taught = examples_of(policy, dataset.select(sorted(shuffled[held_count:].tolist())), length, masked)
    held = examples_of(policy, dataset.select(history.validation_episodes), length, masked) if held_count else None
    ready_to_clone(model)
    _gather_statistics(model, taught)
    best = None
    with _logger(model) as logger, _brought_into_step(model):
        for epoch in range(1, n_epochs + 1):
            rate = value_at(learning_rate, 1 - (epoch - 1) / n_epochs) if callable(learning_rate) else learning_rate
            history.loss.append(cloner.fit(taught, noise.generator.permutation(len(taught.windows)), rate))
            logger.record("pretrain/epoch", epoch, exclude="tensorboard")
            logger.record("pretrain/learning_rate", rate)
            logger.record("pretrain/loss", history.loss[-1])
            if held is not None and (epoch % interval == 0 or epoch == n_epochs):
                history.validation_loss.append(cloner.score(held, np.arange(len(held.windows))))
                history.validation_epochs.append(epoch)
                logger.record("pretrain/validation_loss", history.validation_loss[-1])
                if keep_best and history.best_epoch == epoch:
                    best = {name: tensor.clone() for name, tensor in policy.state_dict().items()}
            logger.dump(epoch)
        if best is not None:
            policy.load_state_dict(best)
    return history


def _held_count(dataset: Demonstrations, split: float | None) -> int:
    episodes = dataset.n_episodes
    if split is None:
        split = _VALIDATION_SPLIT if episodes > 1 else 0
    if check_number("validation_split", split) >= 1:
        raise ValueError(f"validation_split is the share of episodes to hold out, below 1, and cannot be {split!r}.")
    if split and episodes < 2:
        raise ValueError(f"validation_split holds out whole episodes, and there is only one in {dataset.name}.")
    return min(max(round(split * episodes), 1), episodes - 1) if split else 0


def ready_to_clone(model: Any) -> None:
    """Hidden layers of zeros, which is how ARS starts, get no gradient. They are given PyTorch's usual weights."""
    if hasattr(type(model), "weights"):
        model.weights = model.weights  # which takes in any edit to ARS's vector, so that it cannot come back later
    layers = [module for module in model.policy.modules() if isinstance(module, nn.Linear)]
    if len(layers) > 1 and not any(parameter.any() for parameter in model.policy.parameters()):
        with global_generators_kept():
            torch.manual_seed(int(model._runtime.noise.generator.integers(1 << 62)))
            for layer in layers:
                layer.reset_parameters()


def _gather_statistics(model: Any, examples: Examples) -> None:
    """Without them, `learn` would soon give the policy observations on another scale than it was cloned on."""
    observations, normalizer = examples.observations, normalizer_of(model)
    if normalizer is not None and normalizer.training:
        for path, statistics in tracked(normalizer):
            statistics.update(leaf_at(observations, path))
    if model._vec_normalize_env is not None:
        model._note_statistics()
    if getattr(model.policy, "awaits_statistics", False):  # TD3+BC's, which takes them once
        model.policy.standardize(observations if normalizer is None else normalizer.normalize_obs(observations))
    if getattr(model.policy, "normalize", False) and hasattr(model.policy, "update_normalization"):
        for first in range(0, len(examples.targets[0]), _ROWS_AT_ONCE):
            some = map_leaves(itemgetter(slice(first, first + _ROWS_AT_ONCE)), observations)
            model.policy.update_normalization(some if normalizer is None else normalizer.normalize_obs(some))


@contextlib.contextmanager
def _brought_into_step(model: Any) -> Iterator[None]:
    """Whatever was derived from the weights follows them, after Ctrl-C too."""
    try:
        yield
    finally:
        networks = dict(model.policy.named_children())
        for name, network in networks.items():
            if (target := networks.get(f"{name}_target")) is not None:
                target.load_state_dict(network.state_dict())
        if model.use_sde:
            with replay.supplying(model._runtime.noise):
                model.policy.reset_noise()


@contextlib.contextmanager
def _logger(model: Any) -> Iterator[Logger]:
    """Epochs are not steps, so they get a TensorBoard run of their own."""
    if model._custom_logger:
        yield model.logger
        return
    with contextlib.closing(configure_logger(model.verbose, model.tensorboard_log, "pretrain")) as logger:
        yield logger
