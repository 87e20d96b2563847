"""All that the commands print. It is plain text: nothing in it is markup, or can steer the terminal."""

import os
import shlex
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

import typer

from canter.experiment.text import counted, number, printable

__all__ = ["complain", "counted", "for_shell", "number", "say", "say_facts", "say_table"]


def say(line: str = "") -> None:
    typer.echo(printable(line))


def complain(kind: str, message: str) -> None:
    """One line on standard error."""
    typer.echo(f"{kind}: {printable(' '.join(message.split()))}", err=True)


def say_facts(facts: Mapping[str, str]) -> None:
    width = max(map(len, facts))
    for name, fact in facts.items():
        say(f"  {name:{width}}  {fact}")


def say_table(rows: Sequence[Sequence[str]]) -> None:
    """Columns are set to the right, but for the last, which may be a long remark."""
    widths = [max(map(len, column)) for column in zip(*rows)]
    for *cells, remark in rows:
        say("  ".join(["", *(cell.rjust(width) for cell, width in zip(cells, widths)), remark]).rstrip())


def for_shell(path: Path | str) -> str:
    """`path`, ready to be pasted into a command."""
    text = os.path.join(".", path) if str(path).startswith("-") else str(path)
    return subprocess.list2cmdline([text]) if os.name == "nt" else shlex.quote(text)
