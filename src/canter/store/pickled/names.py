"""The classes that a pickle names: canter's in place of Stable-Baselines3's, and otherwise those already imported."""

import importlib
import sys
from typing import Any

import numpy as np

from canter.store.classes import descendants, find_class
from canter.store.pickled.parse import Call, Name, called, checked_name, fields

_LIBRARIES = ("stable_baselines3.", "canter.")
_PACKAGES = ("common", "her", "a2c", "ars", "crossq", "ddpg", "dqn", "ppo", "ppo_mask", "ppo_recurrent", "qrdqn")
_PACKAGES += ("sac", "td3", "tqc", "trpo")  # type: ignore[assignment]


def own_name(node: Any) -> str | None:
    """The bare name of one of Stable-Baselines3's classes, or of canter's."""
    return node.name if isinstance(node, Name) and node.short.startswith(_LIBRARIES) else None


def name_of_class(node: Any) -> Name | None:
    """Cloudpickle writes out a class from a script or a function, of which only the name is used here."""
    if isinstance(node, Name):
        return node
    if called(node) == "cloudpickle._rehydrate_skeleton_class":  # up to cloudpickle 1.4
        skeleton, members = node.args[0], fields(node.args[1])
    elif called(node) == "cloudpickle._make_skeleton_class":
        skeleton, members = node, fields(node)
    else:
        return None
    module = members.get("__module__") or fields(skeleton.args[3])["__module__"]
    return checked_name(module, skeleton.args[1])


def counterpart(name: Name) -> Any:
    """What canter has at the path of one of Stable-Baselines3's names. Only canter's own modules get imported."""
    parts = name.module.split(".")[1:]
    if name.short.startswith("stable_baselines3.") and parts and parts[0] in _PACKAGES:
        try:
            return vars(importlib.import_module(".".join(["canter", *parts]))).get(name.name)
        except ImportError:
            return None
    return None


def look_up(node: Name | Call, bases: tuple[type, ...]) -> type | None:
    """The class that a node stands for, whatever it derives from."""
    name = name_of_class(node)
    if name is None:
        return None
    if name.short.startswith("stable_baselines3."):
        found = counterpart(name)
        return found if isinstance(found, type) else None
    if name.module == "numpy" and name.name in ("bool", "bool_"):
        return np.bool_
    module = "__main__" if name.module == "__mp_main__" else name.module
    if name.short.startswith("torch.") and module not in sys.modules:  # torch moves its classes between files
        module = ".".join(module.split(".")[:2])
    found = find_class(f"{module}:{name.name}", None, bases)
    if found is None and isinstance(node, Call):  # it may have been defined in a function
        namesakes = [cls for cls in descendants(bases) if (cls.__module__, cls.__name__) == (module, name.name)]
        return namesakes[0] if len(namesakes) == 1 else None
    return found
