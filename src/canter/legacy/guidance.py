"""Puts the table's advice into the error that Python would raise anyway. Nothing here runs when an attribute exists."""

import difflib
import functools
import importlib.util
import inspect
import opcode
import reprlib
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, TypeVar, cast

from canter.legacy.table import OLD_NAMES

Function = TypeVar("Function", bound=Callable[..., Any])
_shown = reprlib.Repr()
_shown.maxlist = 100
_IMPORT_FROM = opcode.opmap["IMPORT_FROM"]


def advice_for(places: Iterable[str], name: str, given: Mapping[str, Any] | None = None) -> str | None:
    """What the first of the table's `places` that knows `name` says of it.

    :param given: all the arguments of the call that passed `name`.
    """
    advice = next((OLD_NAMES[place][name] for place in places if name in OLD_NAMES.get(place, ())), None)
    if advice is None:
        return None
    given = given or {}
    text = advice if isinstance(advice, str) else advice(given)
    value = given.get(name, ...)
    is_literal = value is None or type(value) in (bool, int, float, str, list)
    return text.replace("{value}", _shown.repr(value) if is_literal else "...")


def hint(places: Iterable[str], name: str, known: Iterable[str], given: Mapping[str, Any] | None = None) -> str:
    """A sentence to append, with its leading space: advice on an old name, or else the nearest of `known`, if any."""
    if advice := advice_for(places, name, given):
        return f" {advice}"
    by_lower = {each.lower(): each for each in known if not each.startswith("_")}
    nearest = difflib.get_close_matches(name.lower(), by_lower, 1)
    return f" Did you mean {by_lower[nearest[0]]}?" if nearest else ""


def _places(cls: type, suffix: str = "") -> list[str]:
    return [base.__name__ + suffix for base in cls.__mro__ if base.__module__.startswith("canter.")]


# Arguments


def refusal(function: Callable[..., Any], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> TypeError:
    """The error for a call with keywords that `function` does not take. It has a line for each."""
    known = [p.name for p in inspect.signature(function).parameters.values() if p.kind is not p.VAR_KEYWORD]
    given = dict(zip(known, args)) | dict(kwargs)
    label, places = f"{function.__name__}()", [f"{function.__name__}()"]
    if known[:1] == ["self"] and args:
        known, suffix = known[1:], "()" if function.__name__ == "__init__" else f".{label}"
        label, places = type(args[0]).__name__ + suffix, _places(type(args[0]), suffix)
    return TypeError(
        "\n".join(
            f"{label} got an unexpected keyword argument {name!r}.{hint(places, name, known, given)}"
            for name in kwargs
            if name not in known
        )
    )


def guided(function: Function) -> Function:
    """Has a function explain the keywords that it does not take. Its signature stays as it is."""
    signature = inspect.signature(function)
    parameters = signature.parameters
    if any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return function  # whatever it hands them to will explain
    known = frozenset(parameters)

    @functools.wraps(function)
    def checked(*args: Any, **kwargs: Any) -> Any:
        if not known.issuperset(kwargs):
            raise refusal(function, args, kwargs)
        return function(*args, **kwargs)

    # `getfullargspec` does not unwrap, and programs filter their settings by what it lists.
    vars(checked)["__signature__"] = signature
    wrapper = cast(Function, checked)
    wrapper.__defaults__, wrapper.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
    return wrapper


# Attributes


def missing_attribute(cls: type, name: str) -> AttributeError:
    """The error for an attribute that objects of `cls` do not have."""
    return AttributeError(f"{cls.__name__!r} object has no attribute {name!r}.{hint(_places(cls), name, ())}")


class _Removed:
    """Stands in a class where a method once was. `__getattr__` would do too, but slows every other attribute down."""

    def __init__(self, home: type, name: str) -> None:
        self._home, self._name = home, name

    def __get__(self, instance: Any, cls: type) -> Any:
        try:  # a user's mixin may come after `home`, and have the name
            return getattr(super(self._home, cls if instance is None else instance), self._name)
        except AttributeError:
            raise missing_attribute(cls, self._name) from None


class Guided:
    """Canter's classes below this one explain old arguments of `__init__` and `learn`, and old attributes.

    A user's methods are left alone: wrapped, they would pass for canter's own where replay asks whose code runs.
    """

    __slots__ = ()

    def __dir__(self) -> list[str]:
        removed = {name for base in type(self).__mro__ for name, it in vars(base).items() if type(it) is _Removed}
        return [name for name in super().__dir__() if name not in removed or hasattr(self, name)]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if cls.__module__.startswith("canter."):
            for name in vars(cls).keys() & {"__init__", "learn"}:
                setattr(cls, name, guided(vars(cls)[name]))
            for name in OLD_NAMES.get(cls.__name__, ()):
                setattr(cls, name, _Removed(cls, name))


# Imports


def submodule(package: str, name: str) -> object:
    """Lets `canter.common.vec_env` be reached after a bare `import canter`."""
    if name.isidentifier() and not name.startswith("_") and importlib.util.find_spec(f"{package}.{name}"):
        return importlib.import_module(f"{package}.{name}")
    raise AttributeError(f"module {package!r} has no attribute {name!r}")


def lazy_names(package: str, homes: Mapping[str, str]) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which import each name on first use, from its module in `homes`."""
    namespace = vars(sys.modules[package])

    def look_up(name: str) -> object:
        if name not in homes:
            return submodule(package, name)
        namespace[name] = getattr(importlib.import_module(f".{homes[name]}", package), name)
        return namespace[name]

    return look_up, lambda: sorted({*namespace, *homes})


def guide_module(module: str) -> None:
    """Has a module explain the names that it lacks. Call it last, as it wraps the module's own `__getattr__`."""
    namespace = vars(sys.modules[module])
    own = namespace.get("__getattr__")

    def look_up(name: str) -> Any:
        if own is not None and name not in OLD_NAMES.get(module, ()):
            try:
                return own(name)
            except AttributeError as error:
                if repr(name) not in str(error):  # a fault in what it was importing
                    raise
        help_text = "" if name.startswith("_") else hint([module], name, namespace.get("__all__", ()))
        # `from module import name` would swap an AttributeError for a message of its own, and `hasattr` needs one.
        caller = sys._getframe(1)
        if help_text and caller.f_code.co_code[caller.f_lasti] == _IMPORT_FROM:
            raise ImportError(f"cannot import name {name!r} from {module!r}.{help_text}", name=module)
        raise AttributeError(f"module {module!r} has no attribute {name!r}.{help_text}")

    namespace["__getattr__"] = look_up


class _OldModules:
    """The last of the import system's finders, and so asked only about modules that do not exist."""

    @staticmethod
    def find_spec(fullname: str, path: Any = None, target: Any = None) -> None:
        package, _, name = fullname.rpartition(".")
        if package.partition(".")[0] == "canter" and (advice := advice_for([package], name)):
            is_probe = sys._getframe(2).f_globals.get("__name__") == "importlib.util"  # which expects None
            if not is_probe:
                raise ModuleNotFoundError(f"No module named {fullname!r}. {advice}", name=fullname)


sys.meta_path.append(_OldModules)


def HER(*args: Any, **kwargs: Any) -> NoReturn:
    """No longer an algorithm. As in Stable-Baselines3, the name imports, and calling it says what to do."""
    raise ImportError(f"{advice_for(['canter.her'], 'HER')} See docs/migration.md in the documentation.")
