"""Which parameters an optimizer holds, by name: what its own state dict leaves out."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from canter.ops.dynamo import without_dynamo


def describe_optimizer(optimizer: Optimizer, parameters: Mapping[str, Tensor]) -> dict[str, Any]:
    """Its class's name, its defaults, and each group's parameters by their names in ``parameters`` (or None)."""
    names = {id(parameter): name for name, parameter in reversed(list(parameters.items()))}
    groups = [[names.get(id(parameter)) for parameter in group["params"]] for group in optimizer.param_groups]
    return {"name": type(optimizer).__name__, "defaults": optimizer.defaults, "groups": groups}


def rebuild_optimizer(
    current: Optimizer,
    cls: type[Optimizer],
    description: Mapping[str, Any],
    state: Mapping[str, Any],
    parameters: Mapping[str, Tensor],
) -> Optimizer:
    """An optimizer of class ``cls`` with the described groups and the state dict ``state``.

    ``current`` itself is used if it is of that class, so that whatever refers to it still does.
    """
    groups = [[parameters.get(name) for name in names] for names in description["groups"]]
    if [len(group) for group in groups] == [len(group["params"]) for group in current.param_groups]:
        # A parameter that has no name is the one that the model has put in the same position.
        groups = [
            [named if named is not None else placed for named, placed in zip(group, present["params"])]
            for group, present in zip(groups, current.param_groups)
        ]
    state = _without_missing(state, groups)
    param_groups = [
        {**_settings(saved), "params": [parameter for parameter in group if parameter is not None]}
        for group, saved in zip(groups, state["param_groups"], strict=True)
    ]

    if type(current) is not cls:
        accepted = inspect.signature(cls).parameters  # `defaults` can hold more: AdamW's has a key of Adam's
        current = cls(param_groups, **{key: v for key, v in description["defaults"].items() if key in accepted})
    elif _identities(current.param_groups) != _identities(param_groups):
        current.param_groups.clear()
        current.state.clear()
        for group in param_groups:
            current.add_param_group(group)
    current.defaults.update(description["defaults"])
    load_optimizer_state(current, state)
    return current


def load_optimizer_state(optimizer: Optimizer, state: Mapping[str, Any]) -> None:
    """Load a copy: `load_state_dict` adopts the tensors it is given, and two optimizers would then share moments."""
    with without_dynamo():
        optimizer.load_state_dict(copy.deepcopy(dict(state)))


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "param_names"}


def _identities(groups: list[dict[str, Any]]) -> list[list[int]]:
    return [[id(parameter) for parameter in group["params"]] for group in groups]


def _without_missing(state: Mapping[str, Any], groups: list[list[Tensor | None]]) -> Mapping[str, Any]:
    saved_groups = state["param_groups"]
    missing = {i for group, saved in zip(groups, saved_groups) for p, i in zip(group, saved["params"]) if p is None}
    if not missing:
        return state
    warnings.warn(
        f"The saved optimizer also trained {len(missing)} tensors that the loaded model does not have. They are left "
        "out: add them again with add_param_group.",
        stacklevel=2,
    )
    return {
        "state": {index: moments for index, moments in state["state"].items() if index not in missing},
        "param_groups": [
            {**_settings(group), "params": [index for index in group["params"] if index not in missing]}
            for group in saved_groups
        ],
    }
