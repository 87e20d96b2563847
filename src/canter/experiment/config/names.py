"""From the name of a class to the class. A name never leads to a function, or to a module that nobody asked for."""

import copy
import dataclasses
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from canter.experiment.environments import import_module
from canter.experiment.errors import RunError, folded, shown, suggestion
from canter.store.classes import find_class

_PEERS = ("stable_baselines3", "sb3_contrib", "rl_zoo3")
_STOCK = re.compile(
    rf"({'|'.join(_PEERS)}|canter|gym(nasium)?\.wrappers(?!\.vector\.)|torch|th|nn|optim)\.([\w.]+\.)?(?=\w+$)",
    re.IGNORECASE,
)
_DOTTED = re.compile(r"(?P<module>[^\W\d]\w*(\.\w+)*)[.:](?P<name>\w+)")


@dataclasses.dataclass(frozen=True)
class Named:
    """A value, with the plain data that is written down for it."""

    data: Any
    value: Any


def built(argument: Any) -> Any:
    """`argument`, with each `Named` in it replaced by its value."""
    if type(argument) is dict:
        return {key: built(value) for key, value in argument.items()}
    if type(argument) in (list, tuple):
        return type(argument)(map(built, argument))
    return argument.value if isinstance(argument, Named) else argument


def choose(key: str, value: Any, choices: Mapping[str, Any]) -> Any:
    """The choice that `value` names, in any letter case."""
    for name, choice in choices.items():
        if folded(value) == folded(name):
            return choice
    raise RunError(f"{key} cannot be {shown(value)}. {suggestion(str(value), choices)}")


@dataclasses.dataclass
class Scope:
    """What names may stand for, beyond canter's, PyTorch's and Gymnasium's classes."""

    modules: list[str] = dataclasses.field(default_factory=list)
    """Those that the user has let in. With `trust`, any other that is named joins them."""
    objects: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """What a Python config file holds that is not data, by the text that takes its place."""
    just_named: Sequence[str] = ()
    """Those of `modules` that the user has named in this command, whose submodules may be imported."""
    trust: bool = False

    def letting_in(self, modules: Sequence[str]) -> "Scope":
        return dataclasses.replace(self, modules=[*self.modules, *modules], just_named=modules)

    def holds(self, value: Any) -> bool:
        return isinstance(value, str) and value in self.objects

    def object_for(self, reference: str) -> Named:
        """A copy where there can be one, so that no state passes from one model to the next."""
        try:
            return Named(reference, copy.deepcopy(self.objects[reference]))
        except Exception:
            return Named(reference, self.objects[reference])

    def find(self, key: str, name: Any, base: type, stock: Mapping[str, Any]) -> Any:
        """The value in `stock` that `name` stands for, or else a `Named` subclass of `base` that is the user's."""
        if self.holds(name):
            held = self.objects[name]
            is_a_peers = isinstance(held, type) and held.__module__.partition(".")[0] in _PEERS
            return stock[held.__name__] if is_a_peers and held.__name__ in stock else self.object_for(name)
        dotted = _DOTTED.fullmatch(name.strip()) if isinstance(name, str) else None
        if dotted is None:
            return choose(key, name, stock)
        module, full = dotted["module"], f"{dotted['module']}.{dotted['name']}"
        if _STOCK.match(full) and (module.partition(".")[0] in _PEERS or not _is_in(module, self.modules)):
            return choose(key, dotted["name"], stock)
        return Named(full, self._users_class(key, module, dotted["name"], base))

    def _users_class(self, key: str, module: str, name: str, base: type) -> type:
        refusal = f"{key} cannot be {shown(f'{module}.{name}')}"
        is_let_in = _is_in(module, self.modules)
        if "__main__" in module.split("."):
            raise RunError(f"{refusal}: importing that would run a program.")
        if not (self.trust or _is_in(module, self.just_named) or (is_let_in and module in sys.modules)):
            raise RunError(f"{refusal} unless its module is imported. Add --import {module}, or --trust.")
        namespace = vars(import_module(module, f"for {key}"))
        if not is_let_in:
            self.modules.append(module)
        if name not in namespace:
            fitting = [one for one, cls in namespace.items() if _derives(cls, base) and cls.__name__ != base.__name__]
            raise RunError(f"{refusal}: {module} has no such class. {suggestion(name, fitting) if fitting else ''}")
        cls = find_class(f"{module}:{name}", None, ())
        if cls is None or not _derives(cls, base):
            raise RunError(f"{refusal}: it is not a subclass of {base.__name__}, and nothing else is ever called.")
        return cls


def _is_in(module: str, packages: Sequence[str]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)


def _derives(cls: Any, base: type) -> bool:
    """A peer's class counts as canter's of the same name."""
    if not isinstance(cls, type):
        return False
    namesakes = (one for one in cls.__mro__ if one.__name__ == base.__name__)
    return base in cls.__mro__ or any(one.__module__.partition(".")[0] in _PEERS for one in namesakes)
