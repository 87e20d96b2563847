"""Naming a class, and finding it again without running anything that the file chose."""

import contextlib
import importlib
import pkgutil
import secrets
import sys
import weakref
from types import ModuleType
from typing import Any

import numpy as np
import torch

_TORCH_HOMES = (torch.nn, torch.optim)
DEFAULT_BASES = (torch.nn.Module, torch.optim.Optimizer, np.number, np.bool_)
"""What a class may derive from where the caller expects nothing in particular: layers, optimizers and dtypes."""
_NO_CLASSES = ("canter.cli", "canter.common")
_tokens: weakref.WeakKeyDictionary[type, str] = weakref.WeakKeyDictionary()


def class_name(cls: type) -> str:
    """``module:qualified name``, where canter's and torch's classes have a package that outlasts their file."""
    module = cls.__module__
    if _root(cls) == "canter":
        module = ".".join(module.split(".")[:2])
    elif module == "__mp_main__":  # the main script, as a spawned worker knows it
        module = "__main__"
    elif _root(cls) == "torch":
        module = next((home.__name__ for home in _TORCH_HOMES if vars(home).get(cls.__name__) is cls), module)
    return f"{module}:{cls.__qualname__}"


def class_token(cls: type) -> str | None:
    """Tells apart, within this process, the classes that one function makes under one name. None for other classes."""
    return _tokens.setdefault(cls, secrets.token_hex(8)) if "<locals>" in cls.__qualname__ else None


def find_class(name: str, token: str | None, bases: tuple[type, ...]) -> type | None:
    """The class called ``name`` among the modules already imported, whatever it derives from.

    ``bases`` is where to look for a class defined in a function, which no module's namespace holds.
    """
    module, _, qualname = name.partition(":")
    if "<locals>" in qualname:
        namesakes = [cls for cls in descendants(bases) if class_name(cls) == name]
        candidates = [cls for cls in namesakes if token and _tokens.get(cls) == token] or namesakes
        return candidates[0] if len(candidates) == 1 else None
    if module.partition(".")[0] == "canter":
        return _find_own(module, qualname)
    return _look_in(sys.modules.get(module), qualname)


def obstacle_to(cls: type | None, base: type | None) -> str | None:
    """Why a file that is not trusted cannot have this class where `base` is expected, as a clause. None if it can."""
    if cls is None:
        return "which no imported module defines (importing it first is enough)"
    if base is None and cls in (bool, int, float):
        return None
    if not any(wanted in cls.__mro__ for wanted in ((base,) if base else DEFAULT_BASES)):
        return f"which does not derive from {class_name(base) if base else 'a torch module or optimizer'}"
    return "which is not one of torch's public layers or optimizers" if _is_private_to_torch(cls) else None


def _is_private_to_torch(cls: type) -> bool:
    """Outside its layers and optimizers, torch has modules that compile or run whatever their arguments hold."""
    return _root(cls) == "torch" and all(vars(home).get(cls.__name__) is not cls for home in _TORCH_HOMES)


def _root(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def _look_in(holder: Any, qualname: str) -> type | None:
    # Namespaces are read directly: `getattr` on a lazy module or a proxy imports things.
    for part in qualname.split("."):
        if issubclass(type(holder), ModuleType):
            holder = object.__getattribute__(holder, "__dict__").get(part)
        elif issubclass(type(holder), type):
            holder = vars(holder).get(part)
        else:
            return None
    return holder if issubclass(type(holder), type) else None


def descendants(bases: tuple[type, ...]) -> set[type]:
    found: set[type] = set()
    pending = list(bases)
    while pending:
        children: set[type] = set(type.__subclasses__(pending.pop())) - found
        found |= children
        pending += children
    return found


def _find_own(package: str, qualname: str) -> type | None:
    """Look in the package that the class was saved from, then wherever in canter it may have moved."""

    def within(prefix: str) -> type | None:
        modules = [module for name, module in sys.modules.copy().items() if f"{name}.".startswith(f"{prefix}.")]
        found = {cls for module in modules if (cls := _look_in(module, qualname)) and _root(cls) == "canter"}
        return found.pop() if len(found) == 1 else None

    if cls := within(package):
        return cls
    # Users never import canter's inner modules themselves, and importing them runs only our own code.
    if package.count(".") == 1 and package not in _NO_CLASSES and "__" not in package:
        with contextlib.suppress(ImportError):
            for module in pkgutil.iter_modules(getattr(importlib.import_module(package), "__path__", [])):
                with contextlib.suppress(ImportError):
                    importlib.import_module(f"{package}.{module.name}")
    return within(package) or within("canter")
