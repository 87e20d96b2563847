"""What one setting may be in a search, and how that is written: `log(1e-5, 1e-2)`, `[32, 64]`."""

import dataclasses
import json
import math
import re
from typing import Any

from canter.experiment.errors import RunError, shown, suggestion
from canter.experiment.values import as_number, parse_value, spelled

_KINDS = ("uniform", "log", "int", "logint", "pow2", "near1")
_WHOLE = ("int", "logint", "pow2")
_FORMS = ("constant", "lin", "normal", "ou")
_CALL = re.compile(r"(\w+)\s*\((.*)\)", re.DOTALL)
_MOST_CHOICES, _MOST_VALUES = 1000, 100_000
_EXAMPLES = "Write a range such as log(1e-5,1e-2), uniform(0,1) or int(1,10), or choices such as [32,64]."


@dataclasses.dataclass(frozen=True)
class Span:
    """Numbers from `low` to `high`, both included.

    Optuna is given the quantity that is spread evenly, under a name that says so: `log2(n_steps)`, `1 - gamma`.
    """

    kind: str
    low: float
    high: float
    forms: tuple[str, ...] = ("constant",)
    """What the number is of: a constant, the start of a schedule as in `lin_3e-4`, or noise as in `ou_0.1`."""

    def __str__(self) -> str:
        bounds = [str(int(bound)) if self.kind in _WHOLE else repr(bound) for bound in (self.low, self.high)]
        return f"{self.kind}({', '.join([*bounds, *(() if self.forms == ('constant',) else self.forms)])})"

    def draw(self, trial: Any, key: str) -> Any:
        name, (low, high) = self._name(key), sorted(map(self._inner, (self.low, self.high)))
        suggest = trial.suggest_int if self.kind in _WHOLE else trial.suggest_float
        inner = suggest(name, low, high, log=self.kind in ("log", "logint", "near1"))
        number = 2**inner if self.kind == "pow2" else 1 - inner if self.kind == "near1" else inner
        form = trial.suggest_categorical(f"form({key})", self.forms) if len(self.forms) > 1 else self.forms[0]
        return _in_form(form, number)

    def place(self, key: str, value: Any) -> dict[str, Any]:
        """The parameters from which `draw` gives `value`, or none if it is not in the range."""
        form, number = _form_and_number(value)
        if form not in self.forms or not self._is_of_its_kind(number) or not self.low <= number <= self.high:
            return {}
        return {self._name(key): self._inner(number)} | ({f"form({key})": form} if len(self.forms) > 1 else {})

    def examples(self) -> list[Any]:
        """The ends and, if draws can be, a number that is not whole."""
        between = [] if self.kind in _WHOLE else [self.low + (self.high - self.low) / math.pi]
        numbers = [int(end) if self.kind in _WHOLE else end for end in (self.low, self.high)] + between
        return [_in_form(form, number) for form in self.forms for number in numbers]

    def including(self, value: Any) -> "Span":
        number = _form_and_number(value)[1]
        if not self._is_of_its_kind(number):
            return self
        return dataclasses.replace(self, low=min(self.low, number), high=max(self.high, number))

    def up_to(self, most: float) -> "Span":
        """The part that is no more than `most`, or else the one whole number that is nearest below."""
        most = max(int(most), 1)
        high = min(self.high, 1 << most.bit_length() - 1 if self.kind == "pow2" else most)
        return dataclasses.replace(self, low=min(self.low, high), high=high)

    def _name(self, key: str) -> str:
        return {"pow2": f"log2({key})", "near1": f"1 - {key}"}.get(self.kind, key)

    def _inner(self, number: float) -> Any:
        if self.kind in _WHOLE:
            return int(number).bit_length() - 1 if self.kind == "pow2" else int(number)
        return 1 - number if self.kind == "near1" else number

    def _is_of_its_kind(self, number: float) -> bool:
        if not abs(number) <= 2**53 or (self.kind in _WHOLE and number != int(number)):
            return False
        if self.kind == "pow2":
            return number > 0 and int(number).bit_count() == 1
        return number < 1 if self.kind == "near1" else number > 0 or self.kind in ("uniform", "int")


def _in_form(form: str, number: float) -> Any:
    return number if form == "constant" else f"{form}_{number}"


def _form_and_number(value: Any) -> tuple[str, float]:
    form, _, rest = value.partition("_") if isinstance(value, str) else ("constant", "", value)
    number = as_number(rest)
    return form, math.nan if number is None else number


@dataclasses.dataclass(frozen=True)
class Choice:
    """One of some values, in no order. Optuna takes no list or dict, so it is given those as text."""

    values: list[Any]

    def __str__(self) -> str:
        return spelled(self.values)

    def draw(self, trial: Any, key: str) -> Any:
        labels = [*map(_label, self.values)]
        return self.values[labels.index(trial.suggest_categorical(key, labels))]

    def place(self, key: str, value: Any) -> dict[str, Any]:
        return {key: _label(self.values[self.values.index(value)])} if value in self.values else {}

    def examples(self) -> list[Any]:
        return self.values

    def including(self, value: Any) -> "Choice":
        return self if value is None or value in self.values else Choice([*self.values, value])


def _label(value: Any) -> Any:
    return spelled(value) if isinstance(value, list | dict) else value


Range = Span | Choice


def as_range(key: str, given: Any) -> Range:
    """From text, or from a list of choices."""
    if isinstance(given, str) and given.lstrip().startswith("["):
        given = parse_value(given)
    if isinstance(given, list | tuple):
        return _choice(key, list(given))
    if not isinstance(given, str) or not (call := _CALL.fullmatch(given.strip())):
        raise RunError(f"{key} cannot be searched over {shown(given)}. {_EXAMPLES}")
    kind, parts = call[1].lower(), [part.strip().lower() for part in call[2].split(",")]
    if kind not in _KINDS:
        raise RunError(f"{key}: there is no kind of range {shown(call[1])}. {suggestion(kind, _KINDS)}")
    low, high = map(as_number, [*parts, None][:2])
    if low is None or high is None or any(as_number(part) is not None for part in parts[2:]):
        raise RunError(f"{key}: {shown(given)} needs two numbers, the least and the most, with a point for decimals.")
    if wrong := [form for form in parts[2:] if form not in _FORMS]:
        raise RunError(f"{key}: there is no form {shown(wrong[0])}. {suggestion(wrong[0], _FORMS)}")
    span = Span(kind, low, high, tuple(dict.fromkeys(parts[2:])) or ("constant",))
    if not (span._is_of_its_kind(low) and span._is_of_its_kind(high)):
        needs = {"log": "above 0", "int": "whole", "logint": "whole and above 0", "pow2": "powers of two"}
        needs |= {"near1": "below 1", "uniform": "finite"}
        raise RunError(f"{key}: both ends of {shown(given)} must be {needs[kind]}, and at most 2**53.")
    if low > high:
        raise RunError(f"{key}: {shown(given)} is empty. The least comes first.")
    return span


def _choice(key: str, given: list[Any]) -> Choice:
    if not 0 < len(given) <= _MOST_CHOICES:
        raise RunError(f"{key} needs from 1 to {_MOST_CHOICES:,} choices, and has {len(given):,}.")
    values = as_plain(key, given)
    labels = [*map(_label, values)]
    if twice := [label for index, label in enumerate(labels) if label in labels[:index]]:
        raise RunError(f"{key} has the choice {shown(twice[0])} twice.")
    return Choice(values)


def as_plain(key: str, value: Any) -> Any:
    """`value` as a study can store it: tuples are lists, classes their names, and NumPy's numbers Python's."""

    def as_json(part: Any) -> Any:
        if isinstance(part, type):
            is_stock = part.__module__.partition(".")[0] in ("canter", "torch")
            return part.__name__ if is_stock else f"{part.__module__}.{part.__qualname__}"
        if not hasattr(part, "tolist"):
            raise TypeError(f"{shown(part)} is not plain data")
        return part.tolist()

    pieces = []
    try:
        for piece in json.JSONEncoder(default=as_json).iterencode(value):  # lazily: YAML's aliases can multiply
            pieces.append(piece)
            if len(pieces) > _MOST_VALUES:
                raise ValueError("it is far too large")
        return json.loads("".join(pieces))
    except (TypeError, ValueError, RecursionError) as error:
        raise RunError(f"{key} cannot be kept in a study: {error}. Write values as for --set.") from error
