"""The options that bring in the user's own environment."""

import re
from collections.abc import Sequence
from typing import Annotated

import typer

_FLAG = "--env-kwargs"
_PAIR = re.compile(r"\w[\w.]*(=.*|:(?!\S*-v\d+$).*)", re.DOTALL)
"""But not an id such as module:Name-v0."""

EnvKwargs = Annotated[
    list[str] | None,
    typer.Option(_FLAG, metavar="KEY=VALUE", help="An argument of the environment; KEY:VALUE too. Repeat it for more."),
]
Imports = Annotated[
    list[str] | None,
    typer.Option("--import", metavar="MODULE", help="Import a module that has your environment, wrappers or networks."),
]


def spread_env_kwargs(args: Sequence[str]) -> list[str]:
    """Gives each pair of the RL Zoo's `--env-kwargs a:1 b:2` a flag of its own, as the parser needs."""
    spread: list[str] = []
    for arg in args:
        if spread[-2:-1] == [_FLAG] and _PAIR.fullmatch(arg):
            spread.append(_FLAG)
        spread.append(arg)
    return spread
