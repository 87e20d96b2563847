"""From a trainer's arguments to the model's own options."""

import enum
import math
import warnings
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from canter.training.hyper import check_interval
from canter.training.on_policy import OnPolicyAlgorithm
from canter.training.sealing import is_stock_method
from canter.training.transitions import TrainFrequencyUnit


class Default(enum.Enum):
    """For an argument to which None means something else."""

    MODEL = "the model's own"

    def __repr__(self) -> str:
        return "<the model's own>"


@dataclass(frozen=True)
class Plan:
    stride: int | None
    """Steps in one iteration, or None if that depends on the episodes."""
    options: dict[str, Any] = field(default_factory=dict)
    """To assign to the model."""
    updates_per_step: float = 1.0
    """What `gradient_steps=-1` stands for."""
    takes_all_data: bool = False
    """Whether each batch is the whole replay buffer."""

    def steps_in(self, step_per_epoch: int) -> int:
        """An epoch is a whole number of iterations."""
        return step_per_epoch if self.stride is None else -(-step_per_epoch // self.stride) * self.stride


def on_policy_plan(trainer: Any, n_envs: int) -> Plan:
    model, name = trainer.policy, type(trainer.policy).__name__
    refuse(trainer, "update_per_step", f"{name} learns from each collection as a whole. Use repeat_per_collect")
    options = _repeats(trainer)
    if not isinstance(model, OnPolicyAlgorithm):
        return _search_plan(trainer, options)
    refuse(trainer, "episode_per_collect", f"{name}'s rollouts have a fixed length. Use step_per_collect")
    n_steps = _steps_of_each(trainer, n_envs) or model.n_steps
    rows = n_steps * n_envs
    if trainer.step_per_collect is not None:
        options["n_steps"] = n_steps
    if trainer.batch_size is not Default.MODEL:
        size = rows if trainer.batch_size is None else check_interval("batch_size", trainer.batch_size)
        if hasattr(model, "batch_size"):
            options["batch_size"] = size
        elif size < rows:
            refuse(trainer, "batch_size", f"{name} takes no minibatches. Pass None")
    if getattr(model, "normalize_advantage", False) and 1 in (rows, options.get("batch_size")):
        raise ValueError("batch_size and step_per_collect must be above 1: one advantage alone cannot be normalised.")
    return Plan(rows, options)


def _search_plan(trainer: Any, options: dict[str, Any]) -> Plan:
    """For ARS, which plays whole episodes with each of its candidates."""
    model, name = trainer.policy, type(trainer.policy).__name__
    refuse(trainer, "step_per_collect", f"{name} collects whole episodes")
    if trainer.batch_size not in (None, Default.MODEL):
        refuse(trainer, "batch_size", f"{name} takes no minibatches. Pass None")
    episodes = getattr(model, "pop_size", 0) * getattr(model, "n_eval_episodes", 1)
    if trainer.episode_per_collect != episodes:
        reason = f"{name} plays 2 * n_delta * n_eval_episodes = {episodes} episodes for an update. Set those"
        refuse(trainer, "episode_per_collect", reason)
    return Plan(None, options)


def off_policy_plan(trainer: Any, n_envs: int) -> Plan:
    model, options = trainer.policy, _repeats(trainer) | _batch_size(trainer)
    frequency, unit = model.train_freq
    stride = frequency * n_envs if unit is TrainFrequencyUnit.STEP else None
    ratio = 1.0 if model.gradient_steps < 0 else None if stride is None else model.gradient_steps / stride
    if trainer.step_per_collect is not None and trainer.episode_per_collect is not None:
        raise ValueError("Give step_per_collect or episode_per_collect, not both.")
    if steps := _steps_of_each(trainer, n_envs):
        options["train_freq"], stride = (steps, "step"), steps * n_envs
    elif trainer.episode_per_collect is not None:
        episodes = check_interval("episode_per_collect", trainer.episode_per_collect)
        options["train_freq"], stride = (episodes, "episode"), None

    if (given := trainer.update_per_step) is not None:
        if isinstance(given, bool) or not isinstance(given, Real) or not 0 < float(given) < math.inf:
            raise ValueError(f"update_per_step must be a number above 0, not {given!r}.")
        ratio = float(given)
        if stride is not None and round(ratio * stride) == 0:
            raise ValueError(
                f"update_per_step={given} makes no gradient step out of the {stride} steps of a collection."
            )
    if ratio and (given is not None or "train_freq" in options):
        options["gradient_steps"] = -1 if stride is None else max(round(ratio * stride), 1)
    return Plan(stride, options, ratio if ratio and stride is None else 1.0, trainer.batch_size is None)


def offline_plan(trainer: Any) -> Plan:
    for name in ("step_per_collect", "episode_per_collect", "train_collector"):
        refuse(trainer, name, "it collects nothing")
    if trainer.update_per_step != 1:
        refuse(trainer, "update_per_step", "each of its steps is one gradient step")
    return Plan(1, _repeats(trainer) | _batch_size(trainer), takes_all_data=trainer.batch_size is None)


def refuse(trainer: Any, name: str, reason: str) -> None:
    """Raises if this argument was given."""
    if (value := getattr(trainer, name)) is not None:
        shown = f"{name}={value}" if isinstance(value, Real) else name
        raise ValueError(f"{type(trainer).__name__} cannot honour {shown}: {reason}.")


def _steps_of_each(trainer: Any, n_envs: int) -> int | None:
    if trainer.step_per_collect is None:
        return None
    steps = -(-check_interval("step_per_collect", trainer.step_per_collect) // n_envs)
    if steps * n_envs != trainer.step_per_collect:
        warnings.warn(
            f"step_per_collect={trainer.step_per_collect} is not a multiple of the {n_envs} environments, "
            f"so each collection has {steps * n_envs} steps.",
            stacklevel=5,
        )
    return steps


def _repeats(trainer: Any) -> dict[str, Any]:
    if trainer.repeat_per_collect is None:
        return {}
    repeats = check_interval("repeat_per_collect", trainer.repeat_per_collect)
    if hasattr(trainer.policy, "n_epochs"):
        return {"n_epochs": repeats}
    if repeats > 1:
        refuse(trainer, "repeat_per_collect", f"{type(trainer.policy).__name__} does not go over a collection again")
    return {}


def _batch_size(trainer: Any) -> dict[str, Any]:
    if trainer.batch_size is None and not is_stock_method(trainer.policy.train):
        name = type(trainer.policy).__name__
        raise ValueError(f"batch_size=None cannot be honoured: {name}.train draws its own batches. Give a number.")
    if trainer.batch_size is None or trainer.batch_size is Default.MODEL:
        return {}
    return {"batch_size": check_interval("batch_size", trainer.batch_size)}
