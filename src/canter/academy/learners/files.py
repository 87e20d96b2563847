"""Going on from a saved model, under the settings of the present run."""

from pathlib import Path
from typing import Any

from torch import nn

from canter.experiment.errors import RunError, described
from canter.store.errors import ArchiveError

_UNSEEN_IN_SHAPES = ("normalize", "shared_critic", "goals")
"""These may change what weights of the same shapes compute."""


def take_weights(model: Any, path: Path, resume: bool) -> Any:
    """Gives `model` the file's networks and, to `resume`, its optimizers and counters. Returns the file's own model."""
    try:
        saved = type(model).load(path, device=model.device)
    except (OSError, ArchiveError, ValueError) as error:
        raise RunError(f"Cannot go on from {path}: {described(error)}.") from error
    if problem := _difference(saved, model):
        raise RunError(f"Cannot go on from {path}: {problem}.")
    if resume:
        model.set_parameters(saved.get_parameters())
        model.num_timesteps, model._n_updates = saved.num_timesteps, saved._n_updates
        model._seed_own_generators(model.seed)
    else:
        model.policy.load_state_dict(saved.policy.state_dict())
    return saved


def _difference(saved: Any, model: Any) -> str | None:
    for name, verb in (("observation_space", "observes"), ("action_space", "acts in")):
        if getattr(saved, name) != getattr(model, name):
            return f"its model {verb} {getattr(saved, name)}, and this brain {verb} {getattr(model, name)}"
    old, new = saved.policy_kwargs, model.policy_kwargs
    if type(saved.policy) is type(model.policy) and _shapes(saved.policy) == _shapes(model.policy):
        changed = [key for key in _UNSEEN_IN_SHAPES if (old.get(key) or None) != (new.get(key) or None)]
        if not changed:
            return None
    elif type(saved.policy).__name__.startswith("MLAgents"):
        changed = [key for key in new | old if old.get(key) != new.get(key)]
    else:
        return f"its networks are those of {type(saved.policy).__name__}, and not ML-Agents'"
    details = ", ".join(
        f"{key} is {old.get(key, 'not set')} there and {new.get(key, 'not set')} here" for key in changed
    )
    return f"its networks differ ({details}). Use the network_settings that it was trained with, or start a new run"


def _shapes(network: nn.Module) -> dict[str, Any]:
    return {name: tensor.shape for name, tensor in network.state_dict().items()}
