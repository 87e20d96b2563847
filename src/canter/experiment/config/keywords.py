"""Checks the keyword arguments for an environment, wrapper, optimizer or buffer against its signature."""

import collections.abc
import contextlib
import inspect
import re
import types
import typing
import warnings
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from canter.experiment.config.names import Named, Scope, built
from canter.experiment.errors import RunError, at, folded, shown, suggestion
from canter.experiment.values import Grouped, as_count, as_number, as_switch, is_none, number_advice, unpacked

_LAYER = re.compile(r"((torch|th)\.)?nn\.(modules\.\w+\.)?(?P<name>\w+)")
_BARE_TUPLE = re.compile(r"[-\w. ]+(,[-\w. ]*)+")
_CLOSED = ("canter", "gymnasium", "torch")
"""Packages whose `**kwargs` only go on to a base class."""
_SEQUENCES = (tuple, list, collections.abc.Sequence)
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Guess(NamedTuple):
    """The type of an argument's default, for want of an annotation."""

    kind: type


class Signature(NamedTuple):
    hints: dict[str, Any]
    is_open: bool
    """Whether it may take more than `hints` has."""


def kinds_of(hint: Any) -> dict[Any, tuple[Any, ...]]:
    """The types that an annotation allows, each with its arguments."""
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    return {typing.get_origin(one) or one: typing.get_args(one) for one in (hint.__args__ if is_union else [hint])}


def signature_of(target: Any, given: int = 0) -> Signature:
    """What can be passed by keyword to a class or function, after `given` positional arguments."""
    chain = [vars(cls)["__init__"] for cls in getattr(target, "__mro__", ())[:-1] if "__init__" in vars(cls)]
    hints: dict[str, Any] = {}
    is_open = False
    for function in chain if isinstance(target, type) else [target]:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except (TypeError, ValueError):
            return Signature(hints, True)
        annotations = _annotations(function)
        for one in [one for one in parameters if one.kind in _NAMED][isinstance(target, type) + given :]:
            hints.setdefault(one.name, annotations.get(one.name, Guess(type(one.default))))
        if all(one.kind != one.VAR_KEYWORD for one in parameters):
            break
        is_open |= not chain or str(getattr(function, "__module__", "")).partition(".")[0] not in _CLOSED
    return Signature(hints, is_open)


def _annotations(function: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(function)
    except Exception:  # they name what only a type checker imports
        return {}


def as_mapping(key: str, value: Any) -> dict[Any, Any]:
    if not isinstance(value := unpacked(key, value), dict):
        raise RunError(
            f"{key} must be a dict, such as dict(NAME=VALUE), not {shown(value)}. {key}.NAME sets one entry."
        )
    return value


def spelled_as_in(key: str, values: dict[Any, Any], names: Collection[str], is_open: bool = False) -> dict[str, Any]:
    """`values`, with each key as `names` spells it. Unless `is_open`, no other key is allowed."""
    by_fold, spelled = {folded(name): name for name in names}, {}
    for typed, value in values.items():
        name = typed if typed in names else by_fold.get(folded(typed), typed)
        with at(typed):
            if name not in names and not (is_open and isinstance(name, str)):
                advice = suggestion(str(typed), names) if names else "It takes none."
                raise RunError(f"{key} has no option {shown(typed)}. {advice}")
            if name in spelled:
                raise RunError(f"{key}.{name} is given twice, in two spellings.")
        if is_open and name != typed:
            warnings.warn(f"{key}.{typed} is taken to mean {name}, and not as a further argument.", stacklevel=2)
        spelled[name] = value
    return spelled


def checked_keywords(key: str, values: Any, signature: Signature, scope: Scope) -> dict[str, Any]:
    """Quoted numbers become numbers, and lists tuples, where the signature asks for that. The rest is as given."""
    checked = {}
    given = {} if is_none(values) else as_mapping(key, values)
    for name, value in spelled_as_in(key, given, signature.hints, signature.is_open).items():
        with at(name):
            checked[name] = _fitted(f"{key}.{name}", value, signature.hints.get(name, Any), scope)
    return checked


@contextlib.contextmanager
def slips_explained(key: str, target: Any, given: int = 0) -> Iterator[None]:
    """Where a constructor passes `**kwargs` on, only calling it shows that one of them is unknown."""
    try:
        yield
    except RunError as error:
        refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
        names = signature_of(target, given).hints
        if refused is None or error.path or not names or refused[1] in names:
            raise
        with at(key, refused[1]):
            raise RunError(f"{key} has no option {shown(refused[1])}. {suggestion(refused[1], names)}") from error


def _fitted(key: str, value: Any, hint: Any, scope: Scope) -> Any:
    is_guess = isinstance(hint, Guess)
    kinds = kinds_of(hint.kind if is_guess else hint)
    is_optional = kinds.pop(types.NoneType, None) is not None
    if scope.holds(value) or value is None or str in kinds or not kinds:
        return as_given(value, scope)
    if is_optional and is_none(value):
        return None
    if sequence := next((kind for kind in _SEQUENCES if kind in kinds), None):
        is_bare = len(kinds) == 1 and isinstance(value, str) and _BARE_TUPLE.fullmatch(value)
        if isinstance(value := unpacked(key, f"({value})" if is_bare else value), list | tuple):
            inner = set(kinds[sequence]) - {...}
            item_hint = inner.pop() if len(inner) == 1 else Any
            items = [_fitted(f"each entry of {key}", item, item_hint, scope) for item in value]
            return Named(items, tuple(built(items))) if sequence is tuple else items
        if len(kinds) == 1 and not is_guess:
            raise RunError(f"{key} must be a list in brackets, not {shown(value)}.")
    if dict in kinds:
        return as_given(unpacked(key, value), scope)
    if {bool, int, float}.isdisjoint(kinds):
        return as_given(value, scope)
    try:
        return _scalar(key, value, kinds)
    except RunError:
        may_be_more = is_guess or not kinds.keys() <= {bool, int, float}
        if not may_be_more or number_advice(value) or isinstance(value, Grouped):
            raise
    if is_guess and isinstance(value, str):  # such as `flase`, which Python takes for true
        usual = "true or false" if bool in kinds else "a number"
        warnings.warn(f"{key} is given as the text {shown(value)}, though its default is {usual}.", stacklevel=2)
    return as_given(value, scope)


def _scalar(key: str, value: Any, kinds: Collection[Any]) -> Any:
    number = as_number(value)
    if bool in kinds and (number is None or (int not in kinds and float not in kinds)):
        return as_switch(key, value)
    if number is None:
        raise RunError(f"{key} must be a number, not {shown(value)}.{number_advice(value)}")
    if type(value) is int or (isinstance(value, str) and re.fullmatch(r"\s*-?\d{1,30}\s*", value)):
        return int(value)
    if float in kinds:
        return number
    if not number.is_integer():
        raise RunError(f"{key} must be a whole number, not {shown(value)}.")
    return as_count(key, value, -(2**53))


def as_given(value: Any, scope: Scope) -> Any:
    """For a value of unknown type. Only the likes of `nn.ReLU`, and a Python config's objects, are not data."""
    if type(value) is dict:
        return {key: as_given(item, scope) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(as_given(item, scope) for item in value)
    if scope.holds(value):
        return scope.object_for(value)
    if isinstance(value, str) and (layer := _LAYER.fullmatch(value)):
        cls = vars(nn).get(layer["name"])
        return Named(value, cls) if isinstance(cls, type) and issubclass(cls, nn.Module) else value
    return float(value) if isinstance(value, Grouped) else value
