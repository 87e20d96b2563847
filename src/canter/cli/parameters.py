"""The arguments and options that several commands share. Counts arrive as text, so that `1e5` is one."""

from pathlib import Path
from typing import Annotated

import typer

AgentArgument = Annotated[
    str,
    typer.Argument(metavar="AGENT", help="A run folder, a model file (Stable-Baselines3's too), or hf://OWNER/NAME."),
]
Env = Annotated[str | None, typer.Option("--env", metavar="ENV", help="A Gymnasium id. A run has its own.")]
Statistics = Annotated[
    Path | None, typer.Option("--statistics", metavar="FILE", help="A saved VecNormalize, in place of the model's.")
]
Episodes = Annotated[str, typer.Option("--episodes", metavar="N", help="How many episodes to play.")]
Seed = Annotated[str, typer.Option("--seed", metavar="S", help="Seeds the environment and the sampling of actions.")]
Deterministic = Annotated[
    bool, typer.Option("--deterministic/--stochastic", help="Take the likeliest action, or sample one.")
]
MaxSteps = Annotated[
    str | None, typer.Option("--max-steps", metavar="N", help="Cut each episode short after this many steps.")
]
Trust = Annotated[bool, typer.Option("--trust", help="Let the agent import modules and run code that it names.")]
