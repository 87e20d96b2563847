"""Numbers, counts and other people's text, as they are shown in a terminal."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def printable(text: str) -> str:
    """One line that cannot steer the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in _COLOUR.sub("", text))


def number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def distinct_tails(paths: Iterable[Path]) -> list[str]:
    """As much of the end of each path as it takes to tell them apart."""
    split = [Path(os.path.abspath(path)).parts for path in paths]
    depth = next(n for n in range(1, max(map(len, split)) + 1) if len({p[-n:] for p in split}) == len(set(split)))
    return [str(Path(*parts[-depth:])) for parts in split]
