"""What an output format is, and the steps that the formats share."""

from collections.abc import Mapping, Sequence
from typing import Any

from canter.log.media import MEDIA, FormatUnsupportedError

Exclusions = Mapping[str, tuple[str, ...] | None]


class KVWriter:
    """An output that takes one set of named values at each `Logger.dump`."""

    def write(self, key_values: dict[str, Any], key_excluded: Exclusions, step: int = 0) -> None:
        """Write `key_values`. `key_excluded` gives, for each key, the names of the formats that should skip it."""
        raise NotImplementedError(f"{type(self).__name__} must define write()")

    def close(self) -> None:
        """Release whatever the output holds open."""


class SeqWriter:
    """An output that takes the messages given to `Logger.info` and its like."""

    def write_sequence(self, sequence: list[str]) -> None:
        """Write the parts of one message."""
        raise NotImplementedError(f"{type(self).__name__} must define write_sequence()")


def filter_excluded_keys(key_values: dict[str, Any], key_excluded: Exclusions, _format: str) -> dict[str, Any]:
    """The entries of `key_values` that are not excluded from the format named `_format`."""
    return {key: value for key, value in key_values.items() if _format not in (key_excluded.get(key) or ())}


def values_for_text(key_values: dict[str, Any], key_excluded: Exclusions, formats: Sequence[str]) -> dict[str, Any]:
    """The entries excluded from none of `formats`, which cannot show media."""
    for name in formats:
        key_values = filter_excluded_keys(key_values, key_excluded, name)
    for value in key_values.values():
        if isinstance(value, MEDIA):
            raise FormatUnsupportedError(formats, type(value).__name__.lower())
    return key_values


def to_builtin(value: Any) -> Any:
    """An array or tensor as a number if it has one element, or else as nested lists. Anything else is unchanged."""
    if not (hasattr(value, "shape") and hasattr(value, "tolist")):
        return value
    return value.item() if all(size == 1 for size in value.shape) else value.tolist()
