"""A model's networks and optimizers by their dotted names, and putting saved states into them."""

import copy
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from canter.ops.dynamo import without_dynamo
from canter.store.archive import Archive
from canter.store.attributes import recursive_getattr, recursive_setattr
from canter.store.optimizers import load_optimizer_state, rebuild_optimizer
from canter.store.pickled.models import current_moments, current_weights

_EXTRACTOR_ALIASES = ("pi_features_extractor.", "vf_features_extractor.")


def part_of(model: Any, name: str) -> Any:
    part = recursive_getattr(model, name, None)
    return getattr(part, "_orig_mod", part)  # `torch.compile` would put its own prefix on every key


def parts_of(model: Any) -> dict[str, Any]:
    parts = {name: part_of(model, name) for name in model._get_torch_save_params()[0]}
    if absent := [name for name, part in parts.items() if part is None]:
        raise AttributeError(f"_get_torch_save_params names {absent}, which this {type(model).__name__} does not have")
    return parts


def named_tensors(model: Any) -> dict[str, Tensor]:
    """Every tensor that an optimizer might train, by dotted name. One with several names has its usual one first."""
    variables = {name: recursive_getattr(model, name) for name in model._get_torch_save_params()[1]}
    named: dict[str, Tensor] = {}
    for holders in (parts_of(model), variables, vars(model)):
        for name, holder in holders.items():
            if isinstance(holder, nn.Module):
                named.update(getattr(holder, "_orig_mod", holder).named_parameters(name, remove_duplicate=False))
            elif isinstance(holder, Tensor) and holder.is_leaf:
                named[name] = holder
    return named


def check_names(model: Any, states: Mapping[str, Any], exact_match: bool) -> None:
    for name in states:
        if not hasattr(part_of(model, name), "load_state_dict"):
            raise ValueError(f"Key {name} is an invalid object name: the model has {list(parts_of(model))}")
    if exact_match and states.keys() != parts_of(model).keys():
        raise ValueError(f"Names of parameters do not match: expected {list(parts_of(model))}, got {list(states)}")


def load_state(part: Any, state: Mapping[str, Any], strict: bool) -> None:
    if isinstance(part, nn.Module):
        part.load_state_dict(_with_aliases(part, state) if strict else state, strict=strict)
    else:
        load_optimizer_state(part, state)


def _with_aliases(network: nn.Module, state: Mapping[str, Any]) -> Mapping[str, Any]:
    """Before release 1.7, Stable-Baselines3 had a shared extractor under only one of its three names."""
    if not (absent := [key for key in network.state_dict() if key not in state]):
        return state
    tensors = network.state_dict(keep_vars=True)
    given = {id(tensor): key for key, tensor in tensors.items() if key in state}
    aliases = {key: state[given[id(tensors[key])]] for key in absent if id(tensors[key]) in given}
    aliases = {key: value for key, value in aliases.items() if key.startswith(_EXTRACTOR_ALIASES)}
    if not aliases:
        return state
    warnings.warn(
        "The weights lack pi_features_extractor or vf_features_extractor, as before Stable-Baselines3 1.7. Those are "
        "features_extractor by other names, so nothing is lost. Save the model again to be rid of this warning.",
        stacklevel=2,
    )
    completed = copy.copy(state)
    completed.update(aliases)  # type: ignore[attr-defined]
    return completed


def _restore_peers_states(model: Any, states: Mapping[str, Any], strict: bool) -> None:
    """Their files number an optimizer's parameters, in an order that has changed with the networks' layout."""
    places: dict[int, int] = {}
    optimizers = {name: part for name in states if isinstance(part := part_of(model, name), Optimizer)}
    for name in [name for name in states if name not in optimizers]:
        if isinstance(network := part_of(model, name), nn.Module):
            weights, sources = current_weights(states[name], network)
            load_state(network, weights, strict)
            order = {key: position for position, key in enumerate(states[name])}
            if not sources:
                return
            if sources.keys() != order.keys():
                places |= {id(p): order[sources[key]] for key, p in network.named_parameters() if key in sources}
        else:
            load_state(network, states[name], strict)
    for name, optimizer in optimizers.items():
        if moments := current_moments(states[name], optimizer, places):
            with without_dynamo():
                optimizer.load_state_dict(moments)
        else:
            warnings.warn(f"The saved state of {name} does not fit this one, which starts afresh.", stacklevel=2)


def restore_states(
    model: Any, archive: Archive, states: Mapping[str, Any], strict: bool, custom_objects: Mapping[str, Any]
) -> None:
    """Load the networks, and make each optimizer the saved one: its class, its groups and its state."""
    if archive.is_foreign:
        _restore_peers_states(model, states, strict)
        return
    descriptions = archive.read(":optimizers")
    parameters = named_tensors(model)
    for name, state in states.items():
        part = part_of(model, name)
        if name not in descriptions or not isinstance(part, Optimizer):
            load_state(part, state, strict)
            continue
        cls = type(part)
        if cls.__name__ != descriptions[name]["name"]:
            if f":class of {name}" not in archive.names:  # `optimizer_class` was overridden, and this is the result
                warnings.warn(
                    f"{name} is now {cls.__name__}, so the state saved by {descriptions[name]['name']} is not loaded.",
                    stacklevel=2,
                )
                continue
            holder = archive.read(f":class of {name}", custom_objects, {"optimizer_class": Optimizer})
            cls = holder["optimizer_class"]
        optimizer = rebuild_optimizer(part, cls, descriptions[name], state, parameters)
        if optimizer is not part:
            recursive_setattr(model, name, optimizer)


def restore_tensors(model: Any, archive: Archive, custom_objects: Mapping[str, Any]) -> None:
    parts, tensor_names = parts_of(model), model._get_torch_save_params()[1]
    states, variables = archive.read(":parameters"), archive.read(":variables")
    if unmatched := sorted({*parts, *tensor_names} ^ {*states, *variables}):  # one class saved it, a relative loads it
        warnings.warn(
            f"Not loaded, because only one of {archive.name} and {type(model).__name__} has them: {unmatched}",
            stacklevel=3,
        )

    for name in tensor_names:
        current, value = recursive_getattr(model, name, None), variables.get(name)
        if isinstance(current, Tensor) and isinstance(value, Tensor):
            current.data = value.detach().to(current.device)  # an optimizer may hold `current`
        elif isinstance(value, Tensor):
            recursive_setattr(model, name, value.detach().to(model.device).requires_grad_(value.requires_grad))
        elif value is not None:
            recursive_setattr(model, name, value)
    restore_states(model, archive, {name: states[name] for name in parts if name in states}, True, custom_objects)

    requires_grad = archive.read(":requires_grad")
    for name, tensor in named_tensors(model).items():
        tensor.requires_grad_(requires_grad.get(name, tensor.requires_grad))
