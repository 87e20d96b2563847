"""Which objects have state of their own, and which attributes hold it."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.optim import Optimizer

IMMUTABLE = frozenset(
    {type(None), bool, int, float, complex, str, bytes, type(Path()), torch.Size, torch.dtype}
    | {*np.sctypeDict.values()} - {np.void, np.object_}
)
FAMILIAR = frozenset({"canter", "gymnasium", "gym", "stable_baselines3", "sb3_contrib"})
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_CODE = (type, types.ModuleType, types.FunctionType, types.MethodType, types.BuiltinFunctionType, functools.partial)

outside: contextvars.ContextVar[frozenset[int]] = contextvars.ContextVar("outside", default=frozenset())
"""The ids of what an enclosing call has set apart, or is in the middle of."""


class ResumeWarning(UserWarning):
    """A run goes on from its checkpoint, but not exactly as it would have without the interruption."""


@contextlib.contextmanager
def setting_apart(objects: Iterable[object]) -> Iterator[None]:
    token = outside.set(outside.get() | {id(each) for each in objects})
    try:
        yield
    finally:
        outside.reset(token)


def package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


def is_users(cls: type) -> bool:
    """Whether it comes from a script or a checkout, and not from Python or an installed package."""
    if package_of(cls) in sys.stdlib_module_names and cls.__module__ != "__main__":
        return False
    file = getattr(sys.modules.get(cls.__module__), "__dict__", {}).get("__file__") or ""
    return not file.startswith(_INSTALLED) and "-packages" not in file


def is_code(value: Any) -> bool:
    return issubclass(type(value), _CODE)


def code_name(value: Any) -> str:
    return str(getattr(getattr(value, "func", value), "__qualname__", ""))


def remembered_by(function: Any) -> str:
    """The plain values that a function closes over or defaults to, which tell apart two with one name."""
    values = list(getattr(function, "__defaults__", None) or ())
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # it is empty
            values.append(cell.cell_contents)
    return repr([value for value in values if type(value) in IMMUTABLE])


def bound_to(code: Any) -> Any:
    """The objects that a method or a `partial` hands to its function."""
    if type(code) is types.MethodType:
        return code.__self__
    return (code.args, code.keywords) if type(code) is functools.partial else None


def is_walked(cls: type, packages: set[str]) -> bool:
    """Whether an instance's attributes are its state. Those of a writer, a figure or a client belong to one process.

    :param packages: those whose objects have been entered so far, such as an installed environment's.
    """
    if cls is types.SimpleNamespace or dataclasses.is_dataclass(cls) or issubclass(cls, nn.Module | Optimizer):
        return True
    if not (getattr(cls, "__dictoffset__", 0) or _slots(cls)):
        return False
    return (
        package_of(cls) in packages
        or any(package_of(base) in FAMILIAR for base in cls.__mro__)
        or cls.__module__ == "torch.optim.lr_scheduler"
        or is_users(cls)
    )


def _slots(cls: type) -> list[str]:
    members = [
        (name, member) for base in cls.__mro__ if "__slots__" in vars(base) for name, member in vars(base).items()
    ]
    return [name for name, member in members if type(member) is types.MemberDescriptorType]


def attributes_of(obj: Any, skip: Iterable[str] = ()) -> dict[str, Any]:
    """Those that are state, read without running the object's own code."""
    cls = type(obj)
    found = dict(object.__getattribute__(obj, "__dict__")) if cls.__dictoffset__ else {}
    for name in _slots(cls):
        with contextlib.suppress(AttributeError):
            found[name] = object.__getattribute__(obj, name)
    left_out = {*skip, *(name for base in cls.__mro__ for name in vars(base).get("_not_state", ()))}
    if isinstance(obj, nn.Module | Optimizer):  # hooks are code, under keys that count over the whole process
        left_out.update(name for name in found if name.startswith("_") and "hook" in name)
    if isinstance(obj, Optimizer):  # the keys of its `state` are the parameters, which must have been met by then
        found = {"param_groups": obj.param_groups} | found
        left_out.add("step")  # which a learning-rate scheduler wraps, only to check the order of calls
    return {name: value for name, value in found.items() if name not in left_out}


def set_attribute(obj: Any, name: str, value: Any) -> None:
    """Without `__setattr__` and properties, whose effects are part of the state that is being put back."""
    if name in _slots(type(obj)):
        object.__setattr__(obj, name, value)
    else:
        object.__getattribute__(obj, "__dict__")[name] = value
