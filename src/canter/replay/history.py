"""What one process hands to the next about a step, so that both choose alike between recording and eager PyTorch.

Programs cannot be handed on, but their keys can. Recording one of those again is free, as finding it would have been.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any, TypedDict

from canter.replay.safety.guards import IMMUTABLE

REFUSED = "refused"
"""In place of a key, for a recording that gave no program."""


class StepHistory(TypedDict):
    credit: float
    passes: int
    programs: dict[str, list[str]]
    """For the name of each signature that has been met, the keys of the programs that may serve again."""


def name_of(signature: Any) -> str:
    """The same in any process, so an object counts only by its class."""
    return hashlib.sha256(repr(_outline(signature)).encode()).hexdigest()[:16]


def _outline(value: Any) -> Any:
    if isinstance(value, IMMUTABLE):
        return value
    if isinstance(value, tuple):
        return [*map(_outline, value)]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [_outline(getattr(value, field.name, None)) for field in dataclasses.fields(value)]
    return getattr(value, "__qualname__", type(value).__qualname__)
