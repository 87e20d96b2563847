"""Going on from a saved model, under the settings of the present run."""

import copy
import warnings
from pathlib import Path
from typing import Any

from canter.experiment.brain_view import has_brain_networks
from canter.experiment.errors import RunError, described
from canter.nets.layers import weight_shapes
from canter.nets.mlagents import MLAgentsPolicy, POCAPolicy
from canter.store.errors import ArchiveError

_UNSEEN_IN_SHAPES = ("normalize", "shared_critic", "goals")
"""These may change what weights of the same shapes compute."""
_CRITIC = ("vf_features_extractor.", "lstm_critic.", "mlp_extractor.", "value_net.")


def take_weights(model: Any, path: Path, resume: bool, match_heads: Any = None) -> Any:
    """Gives `model` the file's networks and, to `resume`, its optimizers and counters. Returns the file's own model."""
    try:
        saved = type(model).load(path, device=model.device)
    except (OSError, ArchiveError, ValueError) as error:
        raise RunError(f"Cannot go on from {path}: {described(error)}.") from error
    if resume and (then := _signal_names(saved)) != (now := _signal_names(model)):
        raise RunError(
            f"Cannot go on from {path}: its reward_signals are {then}, and these settings have {now}. "
            "To change them, start a new run with --initialize-from."
        )
    if not resume:
        _match_critic(saved, model)
        _match_value_heads(saved.policy, model.policy) if match_heads is None else match_heads(saved, model)
    if problem := _difference(saved, model) or _take_signals(saved, model, resume):
        raise RunError(f"Cannot go on from {path}: {problem}.")
    if resume:
        states = {name: state for name, state in saved.get_parameters().items() if not name.startswith("signal")}
        model.set_parameters(model.get_parameters() | states)
        model.num_timesteps, model._n_updates = saved.num_timesteps, saved._n_updates
        model._seed_own_generators(model.seed)
    else:
        model.policy.load_state_dict(saved.policy.state_dict())
    return saved


def _match_critic(saved: Any, model: Any) -> None:
    """Between PPO and MA-POCA only the actor carries over."""
    old, new = policies = saved.policy, model.policy
    if not all(isinstance(each, MLAgentsPolicy) for each in policies):
        return
    ours, theirs = (
        [entry for entry in weight_shapes(each).items() if not entry[0].startswith(_CRITIC)] for each in policies
    )
    if isinstance(old, POCAPolicy) != isinstance(new, POCAPolicy) and dict(ours) == dict(theirs):
        state = old.state_dict()
        new.load_state_dict({name: state[name] for name, _ in ours}, strict=False)
        saved.policy, saved.policy_kwargs["shared_critic"] = new, model.policy_kwargs.get("shared_critic")


def _match_value_heads(saved: Any, policy: Any) -> None:
    """Gives the saved policy the new one's heads, with its own weights for each reward signal that both have."""
    old, new = (getattr(each, "value_heads", None) for each in (saved, policy))
    if old is None or new is None or old == new or saved.value_net.in_features != policy.value_net.in_features:
        return
    heads = copy.deepcopy(policy.value_net)
    for name in set(old) & set(new):
        for own, theirs in zip(heads.parameters(), saved.value_net.parameters()):
            own.detach()[new.index(name)] = theirs.detach()[old.index(name)]
    saved.value_net = heads


def _take_signals(saved: Any, model: Any, resume: bool) -> str | None:
    """Copies the networks of the reward signals, or says why a run cannot resume with these."""
    old, new = (getattr(each, "signals", None) for each in (saved, model))
    if old is not None and new is not None and (unfit := new.take_over(old, with_optimizer=resume)):
        problem = f"the networks of its reward signal {unfit[0]} differ from those of these settings"
        if resume:
            return f"{problem}. Use the settings that it was trained with, or --initialize-from in a new run"
        warnings.warn(f"The saved model is used, but {problem}, which start afresh.", stacklevel=3)
    return None


def _signal_names(model: Any) -> str:
    return " and ".join(getattr(model, "reward_signals", None) or ["extrinsic"])


def _difference(saved: Any, model: Any) -> str | None:
    for name, verb in (("observation_space", "observes"), ("action_space", "acts in")):
        if getattr(saved, name) != getattr(model, name):
            return f"its model {verb} {getattr(saved, name)}, and this brain {verb} {getattr(model, name)}"
    old, new = saved.policy_kwargs, model.policy_kwargs
    if type(saved.policy) is type(model.policy) and weight_shapes(saved.policy) == weight_shapes(model.policy):
        changed = [key for key in _UNSEEN_IN_SHAPES if (old.get(key) or None) != (new.get(key) or None)]
        if not changed:
            return None
    elif has_brain_networks(saved):
        changed = [key for key in new | old if old.get(key) != new.get(key)]
    else:
        return f"its networks are those of {type(saved.policy).__name__}, and not ML-Agents'"
    details = ", ".join(
        f"{key} is {old.get(key, 'not set')} there and {new.get(key, 'not set')} here" for key in changed
    )
    return f"its networks differ ({details}). Use the network_settings that it was trained with, or start a new run"
