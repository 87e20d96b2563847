"""Reads values as people type them. Python's parser finds the structure, and nothing is ever evaluated."""

import ast
import contextlib
import json
import math
import operator
import re
import warnings
from collections.abc import Iterable
from typing import Any

from canter.experiment.errors import RunError, shown

LARGEST_SEED = 2**32 - 1
"""NumPy's global generator takes no more."""
CURLY_QUOTES = "\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb"
GROUPED = re.compile(r"[1-9]\d{0,2}\.\d{3}")
"""As in 100.000, which in half of the world is a hundred thousand."""
NO_SEPARATORS = "Write a decimal point as a point, and a number without separators, as in 0.99 or 100000."

_OPENINGS = re.compile(r"[\[{(]|dict\s*\(", re.IGNORECASE)
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_CONSTANTS = {"inf": math.inf, "pi": math.pi}
_SWITCHES = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv}
_LONGEST_REPEAT = 64


class Grouped(float):
    """A number that was spelled as `GROUPED`, and so cannot be taken for a count."""


class _Code(ValueError):
    """An expression that only running it could give the value of."""


def spelled(value: Any) -> str:
    """`value` as `--set` reads it."""
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """`key=value` texts as one nested dict. A dotted key sets one entry of a dict, and the last word on a key wins."""
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        first, *inner = key.split(".")
        *parents, last = names = [first.replace("-", "_"), *inner]  # the others may be keys of the user's own dict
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


def parse_env_kwargs(assignments: Iterable[str] | None) -> dict[str, Any]:
    """As `parse_assignments`, and the RL Zoo's `key:value` too."""
    texts = [re.sub(r"^([^:=]*):", r"\1=", assignment) for assignment in assignments or ()]
    for text in texts:
        if not re.fullmatch(r"\s*[\w.-]+\s*=.+", text, re.DOTALL):
            raise RunError(f"--env-kwargs takes key=value or key:value, such as g=9.81, and not {shown(text)}.")
        if re.fullmatch(r"[^=]*=\s*(?!dict\b|float\b|int\b)[A-Za-z_][\w.]*\(.*\)\s*", text):
            raise RunError(f"--env-kwargs cannot take {shown(text)}: no code is run. A Python config file can.")
    return parse_assignments(texts)


def parse_value(text: str) -> Any:
    """A number, a switch, None, or a list, tuple or dict of values. Anything else, such as `nn.ReLU`, stays text."""
    text = text.strip()
    is_container = _OPENINGS.match(text)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python has opinions on text that is not meant as Python
            node = ast.parse(text, mode="eval").body
        if not is_container and isinstance(node, ast.BinOp | ast.Tuple):  # 2024-10-12 is no sum, nor 0,99 a pair
            return text
        value = _value(node, text.encode().splitlines())
    except (SyntaxError, ValueError, ArithmeticError, RecursionError, MemoryError) as error:
        if is_container:
            raise RunError(f"cannot read {shown(text)}. {_advice(text, error)}") from error
        return text
    is_quoted = isinstance(node, ast.Constant)
    return value if is_container or is_quoted or not isinstance(value, str | list) else text


def unpacked(key: str, value: Any) -> Any:
    """`value`, or what it stands for if it is a list or dict in quotes, as the RL Zoo's files have them."""
    try:
        return parse_value(value) if isinstance(value, str) and _OPENINGS.match(value.strip()) else value
    except RunError as error:
        raise RunError(f"{key}: {error}") from error


def _advice(text: str, error: Exception) -> str:
    if isinstance(error, _Code):
        return str(error)
    if any(quote in text for quote in CURLY_QUOTES):
        return "It has curly quotes: use ' or \"."
    if "\xa0" in text:
        return "It has a no-break space, as from a web page. Use plain spaces."
    if odd := next((char for char in text if not char.isascii()), None):
        return f"It has the character {odd!a}: type it again."
    if re.search(r"=\s*-?\d+,\d", text):
        return NO_SEPARATORS
    return "Write a list as [64,64] and a dict as dict(pi=[64],vf=[64]), in quotes if there are spaces."


def _value(node: ast.expr, lines: list[bytes]) -> Any:
    match node:
        case ast.Constant(value=float() as number) if GROUPED.fullmatch(_source(node, lines)):
            return Grouped(number)
        case ast.Constant(value=None | bool() | int() | float() | str() as constant):
            return constant
        case ast.Name(id=word):
            return _WORDS.get(word.lower(), word)
        case ast.Attribute(value=ast.Name(id="np" | "numpy" | "math"), attr="inf" | "pi" as name):
            return _CONSTANTS[name]
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            if _is_number(size := _value(operand, lines)):
                return -size if isinstance(sign, ast.USub) else size
        case ast.BinOp(left=left, op=operation, right=right):
            if (result := _combined(_value(left, lines), operation, _value(right, lines))) is not None:
                return result
        case ast.List(elts=items):
            return [_value(item, lines) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_value(item, lines) for item in items)
        case ast.Dict(keys=keys, values=items):
            return _dict((key and _value(key, lines), _value(item, lines)) for key, item in zip(keys, items))
        case ast.Call(func=ast.Name(id=name), args=[], keywords=entries) if name.lower() == "dict":
            return _dict((entry.arg, _value(entry.value, lines)) for entry in entries)
        case ast.Call(func=ast.Name(id="float" | "int" as kind), args=[ast.Constant(value=spelled)], keywords=[]):
            return float(str(spelled)) if kind == "float" else int(float(str(spelled)))
    if node.lineno != node.end_lineno or not isinstance(node, ast.Attribute | ast.BinOp | ast.UnaryOp):
        raise _Code(f"No code is run, and {shown(ast.unparse(node))} is code. A Python config file can hold that.")
    return _source(node, lines)


def _source(node: ast.expr, lines: list[bytes]) -> str:
    return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _combined(left: Any, operation: ast.operator, right: Any) -> Any:
    """Small sums such as `2**8` and `[64] * 2`. None for anything else."""
    if type(left) is list and type(right) is int and isinstance(operation, ast.Mult):
        is_small = len(left) * right <= _LONGEST_REPEAT and all(map(_is_number, left))
        return left * right if is_small else None
    if not all(_is_number(side) and abs(side) < 1e30 for side in (left, right)):
        return None
    if isinstance(operation, ast.Pow):
        return left**right if left > 0 and abs(right) <= _LONGEST_REPEAT else None
    return _ARITHMETIC[type(operation)](left, right) if type(operation) in _ARITHMETIC else None


def _dict(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    result = {}
    for key, value in pairs:
        if not isinstance(key, str | int | float):
            raise ValueError("a key must be a name or a number")
        if key in result:
            raise _Code(f"{shown(key)} is given twice.")
        result[float(key) if isinstance(key, Grouped) else key] = value
    return result


def as_number(value: Any) -> float | None:
    """`value` as a float, from text too, or None if it is not a number."""
    if isinstance(value, int | float | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return None if math.isnan(number := float(value)) else number
    return None


def number_advice(value: Any) -> str:
    """A sentence to add, for text that is a number as some countries or programs write it."""
    if not isinstance(value, str) or as_number(value.strip().lower().removeprefix("lin_")) is not None:
        return ""
    if re.fullmatch(r"(lin_)?[-+]?\d+([,.'\s\u2019]\d+)+(e[-+]?\d+)?", value.strip(), re.IGNORECASE):
        return f" {NO_SEPARATORS}"
    return " It has a dash in place of a minus sign." if re.search("[\u2010-\u2015\u2212]", value) else ""


def as_count(name: str, value: Any, least: int = 1, most: int = 2**53) -> int:
    """A whole number within the bounds, which may be spelled `1e5` or `100_000`."""
    number = as_number(value)
    if number is not None and (isinstance(value, Grouped) or (isinstance(value, str) and GROUPED.fullmatch(value))):
        raise RunError(f"{name} is {number:.3f}, whose point may part thousands. Write the number without it.")
    if number is None or not number.is_integer() or number < least:
        raise RunError(f"{name} must be a whole number of at least {least}, not {shown(value)}.{number_advice(value)}")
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


def is_none(value: Any) -> bool:
    return value is None or (isinstance(value, str) and value.strip().lower() in ("none", "null"))
