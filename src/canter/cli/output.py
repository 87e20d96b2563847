"""All that the commands print. It is plain text: nothing in it is markup, or can steer the terminal."""

import os
import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

import typer

_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in _COLOUR.sub("", text))


def say(line: str = "") -> None:
    typer.echo(_printable(line))


def complain(kind: str, message: str) -> None:
    """One line on standard error."""
    typer.echo(f"{kind}: {_printable(' '.join(message.split()))}", err=True)


def say_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        say(f"  {name:{width}}  {fact}")


def number(value: float) -> str:
    return f"{value:,.1f}" if abs(value) >= 10 else f"{value:.3g}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def for_shell(path: Path | str) -> str:
    """`path`, ready to be pasted into a command."""
    text = os.path.join(".", path) if str(path).startswith("-") else str(path)
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)
