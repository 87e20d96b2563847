"""Makes the schema's dataclasses from items, and checks each value's type and range."""

import dataclasses
import functools
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from canter.academy.settings.hints import unknown_key
from canter.academy.settings.items import Block, Item
from canter.experiment.errors import RunError, folded
from canter.experiment.values import as_count, as_number, as_switch, number_advice

T = TypeVar("T")

_INT32 = 2**31 - 1
_FLOAT32 = 3.4e38


class _Range(NamedTuple):
    least: float
    most: float = math.inf
    is_open: bool = False
    """Whether `least` itself is out."""

    def __str__(self) -> str:
        if self.least == -math.inf:
            return "a finite number"
        if self.most == math.inf:
            return f"a number {'above' if self.is_open else 'of at least'} {self.least:g}"
        return (
            f"a number {'above' if self.is_open else 'from'} {self.least:g} {'and up ' * self.is_open}to {self.most:g}"
        )


def _for(names: str, bounds: _Range) -> dict[str, _Range]:
    return dict.fromkeys(names.split(), bounds)


_RANGES = {
    **_for("gamma lambd play_against_latest_model_ratio", _Range(0, 1)),
    **_for("learning_rate beta epsilon strength restarts_rate_limit_period_s", _Range(0)),
    **_for("init_entcoef steps_per_update reward_signal_steps_per_update", _Range(0, is_open=True)),
    **_for("time_scale timeout_wait", _Range(0, is_open=True)),
    **_for("num_layers buffer_init_steps steps samples_per_update lesson", _Range(0)),
    **_for("min_lesson_length quality_level capture_frame_rate", _Range(0, _INT32)),
    **_for("keep_checkpoints max_lifetime_restarts restarts_rate_limit_n", _Range(-1)),
    **_for("seed target_frame_rate", _Range(-1, _INT32)),
    **_for("width height num_areas target_episodes", _Range(1, _INT32)),
    **_for("base_port worker_id", _Range(0, 65535)),
    "tau": _Range(0, 1, is_open=True),
}
"""Any other count is at least 1, and any other number is finite."""


field_types: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def build(cls: type[T], parent: Item, entries: Block | None = None, *, lenient: bool = False, **ready: Any) -> T:
    """A `cls` from the entries of `parent`, or from those given, and from values that are `ready`.

    :param lenient: an unknown key is a warning. That is so wherever ML-Agents lets one pass.
    """
    entries, kinds = parent.block() if entries is None else entries, field_types(cls)
    refuse_unknown(entries, kinds, parent.name, lenient=lenient)
    values = {key: convert(item, kinds[key], key) for key, item in entries.items() if key in kinds and key not in ready}
    for each in dataclasses.fields(cls):  # type: ignore[arg-type]
        is_required = each.default is dataclasses.MISSING and each.default_factory is dataclasses.MISSING
        if is_required and each.name not in values and each.name not in ready:
            raise parent.error(f"{parent.name} needs {each.name}.")
    return _pointing(lambda: cls(**values, **ready), parent, entries)


def refuse_unknown(entries: Block, known: Iterable[str], where: str, *, lenient: bool = False) -> None:
    known = list(known)
    for key, item in entries.items():
        if key not in known:
            if not lenient:
                raise item.error(unknown_key(item.name, where, known))
            item.warn(unknown_key(item.name, where, known, is_skipped=True))


def convert(item: Item, kind: Any, key: str = "") -> Any:
    """The item's value as a `kind`, within the range of the setting `key`."""
    origin, parts = typing.get_origin(kind), typing.get_args(kind)
    if origin in (typing.Union, types.UnionType):  # with None
        return None if item.value is None else convert(item, parts[0], key)
    if dataclasses.is_dataclass(kind):
        return build(typing.cast(type, kind), item, lenient=True)
    if origin is Mapping:
        return {name: convert(each, parts[1]) for name, each in item.named().items()}
    if item.value is None:
        is_entry = bool(item.path) and isinstance(item.path[-1], int)
        raise item.error(f"{'an entry of ' * is_entry}{item.name} has no value.")
    if origin is tuple:
        return tuple(convert(each, parts[0]) for each in item.listed())
    if origin is Literal:
        return choice(item, parts)
    if isinstance(item.value, dict | list):
        raise item.error(f"{item.name} must be one value, not {item}.")
    if kind is bool:
        return _pointing(lambda: as_switch(item.name, item.value), item)
    if kind is int:
        least, most, _ = _RANGES.get(key, _Range(1))
        return _pointing(lambda: as_count(item.name, item.value, int(least), int(min(most, 2**53))), item)
    return _number(item, _RANGES.get(key, _Range(-math.inf))) if kind is float else _text(item)


def choice(item: Item, words: Iterable[str]) -> str:
    words = list(words)
    word = "none" if item.value is None else folded(item.value) if isinstance(item.value, str) else ""
    if word not in words:
        raise item.error(f"{item.name} cannot be {item}. Choose from {', '.join(words)}.")
    return word


def _number(item: Item, bounds: _Range) -> float:
    number = as_number(item.value)
    if number is None or not bounds.least <= number <= bounds.most or (bounds.is_open and number == bounds.least):
        raise item.error(f"{item.name} must be {bounds}, not {item}.{number_advice(item.value)}")
    if abs(number) > _FLOAT32:
        raise item.error(f"{item.name} must be finite as a 32-bit float, and {item} is not.")
    return float(number)


def _text(item: Item) -> str:
    if type(item.value) not in (str, int):  # 1.10 and `no` have lost their spelling by now
        raise item.error(f"{item.name} must be text, not {item}. Put it in quotes.")
    if not str(item.value).strip() or "\0" in str(item.value):
        raise item.error(f"{item.name} cannot be {item}.")
    return str(item.value)


def _pointing(make: Callable[[], T], item: Item, entries: Block | None = None) -> T:
    """Gives an error of `make` the place of the entry that it is about, or else the item's."""
    try:
        return make()
    except RunError as error:
        culprit = (entries or {}).get(error.path[0], item) if error.path else item
        raise culprit.error(str(error)) from None
