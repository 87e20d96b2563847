"""Reads values as people type them. Python's parser finds the structure, and nothing is ever evaluated."""

import ast
import contextlib
import math
import warnings
from collections.abc import Iterable
from typing import Any

from canter.experiment.errors import RunError, shown

LARGEST_SEED = 2**32 - 1
"""NumPy's global generator takes no more."""

_WORDS = {"true": True, "false": False, "none": None, "null": None}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` texts as one nested dict. A dotted key sets one entry of a dict, and the last word on a key wins."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        *parents, last = names = key.replace("-", "_").split(".")
        if not (equals and text and all(names)):
            raise RunError(f"Expected key=value, such as gamma=0.98, and got {shown(assignment)}.")
        holder = values
        for name in parents:
            if not isinstance(holder.get(name), dict):
                holder[name] = {}
            holder = holder[name]
        try:
            value = parse_value(text)
        except RunError as error:
            raise RunError(f"{key}: {error}") from error
        both_dicts = isinstance(value, dict) and isinstance(holder.get(last), dict)
        holder[last] = holder[last] | value if both_dicts else value
    return values


def parse_value(text: str) -> Any:
    """A number, a switch, None, or a list or dict of values. Anything else, such as `nn.ReLU`, stays text."""
    text = text.strip()
    is_container = text.startswith(("[", "{", "(", "dict("))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has opinions on text that is not meant as Python
            node = ast.parse(text, mode="eval").body
        value = _value(node, text)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        if is_container:
            raise RunError(
                f"cannot read {shown(text)}. Write a list as [64,64] and a dict as dict(pi=[64],vf=[64]), "
                "in quotes if there are spaces."
            ) from error
        return text
    is_quoted = isinstance(node, ast.Constant)
    return value if is_container or is_quoted or not isinstance(value, str | list) else text


def _value(node: ast.expr, source: str) -> Any:
    match node:
        case ast.Constant(value=None | bool() | int() | float() | str() as constant):
            return constant
        case ast.UnaryOp(op=ast.USub(), operand=ast.Constant(value=int() | float() as number)):
            return -number
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.List(elts=items) | ast.Tuple(elts=items):
            return [_value(item, source) for item in items]
        case ast.Dict(keys=keys, values=items):
            return {_key(key and _value(key, source)): _value(item, source) for key, item in zip(keys, items)}
        case ast.Call(func=ast.Name(id="dict"), args=[], keywords=entries):
            return {_key(entry.arg): _value(entry.value, source) for entry in entries}
        case ast.Call(func=ast.Name(id="float"), args=[ast.Constant(value=str() as spelled)], keywords=[]):
            return float(spelled)
    return ast.get_source_segment(source, node)


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise ValueError("a key must be a name")
    return key


def as_number(value: Any) -> float | None:
    """`value` as a float, from text too, or None if it is not a number."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return None if math.isnan(number := float(value)) else number
    return None


def as_count(name: str, value: Any, least: int = 1, most: int = 2**53) -> int:
    """A whole number within the bounds, which may be spelled `1e5` or `100_000`."""
    number = as_number(value)
    if number is None or not number.is_integer() or number < least:
        raise RunError(f"{name} must be a whole number of at least {least}, not {shown(value)}.")
    if number > most:
        raise RunError(f"{name} must be at most {most}, not {shown(value)}.")
    return int(number)


def as_seed(name: str, value: Any) -> int:
    return as_count(name, value, 0, LARGEST_SEED)


def as_switch(name: str, value: Any) -> bool:
    word = str(value).strip().lower() if isinstance(value, int | str) else None
    if word not in _SWITCHES:
        raise RunError(f"{name} must be true or false, not {shown(value)}.")
    return _SWITCHES[word]
