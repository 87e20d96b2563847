"""The arguments and options that several commands share. Counts arrive as text, so that `1e5` is one."""

from pathlib import Path
from typing import Annotated

import typer

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run folder, or the model.zip in one.")]
Episodes = Annotated[str, typer.Option("--episodes", metavar="N", help="How many episodes to play.")]
Seed = Annotated[str, typer.Option("--seed", metavar="S", help="Seeds the environment and the sampling of actions.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic/--stochastic", help="Take the likeliest action, or sample one.")
]
MaxSteps = Annotated[
    str | None, typer.Option("--max-steps", metavar="N", help="Cut each episode short after this many steps.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let the run import modules and run code that it names.")]
