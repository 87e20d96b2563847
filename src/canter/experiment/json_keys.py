"""JSON objects with a key given twice, of which Python's reader would silently keep the last."""

from typing import Any

from canter.experiment.errors import shown


class RepeatedKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"{shown(key)} is given twice")
        self.key = key


def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise RepeatedKeyError(key)
        values[key] = value
    return values
