"""The arguments and options that several commands share. Counts arrive as text, so that `1e5` is one."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.errors import RunError, with_option
from canter.experiment.values import as_count, as_seed, parse_assignments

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
Best = Annotated[bool, typer.Option("--best", help="Take the run's best model in evaluation, and not its last.")]

_SET_HELP = (
    "Any argument of the algorithm, or n_envs, normalize or atari. Repeat it for more. For example: "
    "learning_rate=lin_3e-4, n_envs=8, policy_kwargs.net_arch=[32,32], policy_kwargs.activation_fn=ReLU."
)
AlgorithmArgument = Annotated[str, typer.Argument(metavar="ALGORITHM", help=f"One of: {', '.join(ALGORITHMS)}.")]
EnvArgument = Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:Name-v0 for your own.")]
Steps = Annotated[
    str | None,
    typer.Option("--steps", metavar="N", help="Steps over all environments. By default the config's, or 100,000."),
]
RunSeed = Annotated[str | None, typer.Option("--seed", metavar="S", help="By default one is drawn, and recorded.")]
Assignments = Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP)]
Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="Settings in the RL Zoo's form, for the tuned ones.")
]
Variant = Annotated[
    str | None,
    typer.Option(
        "--variant",
        metavar="NAME",
        help="For ppo: be sb3, cleanrl, baselines, tianshou or mlagents. See `canter variants`.",
    ),
]
Tuned = Annotated[
    bool, typer.Option("--tuned/--no-tuned", help="Start from tuned settings where there are some, or from defaults.")
]
TrustConfig = Annotated[bool, typer.Option("--trust", help="Let the config import modules and run code.")]
EvalEpisodes = Annotated[
    str | None, typer.Option("--eval-episodes", metavar="N", help="Test episodes in each evaluation; 5 by default.")
]
LauncherName = Annotated[
    str | None, typer.Option("--launcher", metavar="NAME", help="sequential, local (the default) or ray.")
]
Address = Annotated[
    str | None, typer.Option("--address", metavar="HOST:PORT", help="A Ray cluster. By default one is started here.")
]
Workers = Annotated[
    str | None, typer.Option("--workers", metavar="N", help="Runs at a time. By default, as many as there are cores.")
]
Threads = Annotated[str | None, typer.Option("--threads", metavar="N", help="Threads for each run; 1 by default.")]


def optional_count(name: str, text: str | None) -> int | None:
    return None if text is None else as_count(name, text)


def option(metavar: str, words: str, *flags: str) -> Any:
    return typer.Option(*flags, metavar=metavar, help=words)


def typed_options(assignments: list[str] | None, seed: str | None, variant: str | None = None) -> dict[str, Any]:
    """`--set`, `--seed` and `--variant`, as `resolve_settings` takes them."""
    options = with_option(
        parse_assignments(assignments or []), "seed", None if seed is None else as_seed("--seed", seed)
    )
    return with_option(options, "variant", variant)


def typed_launcher(name: str | None, address: str | None, workers: str | None, threads: str | None) -> Any:
    """Nothing is started yet."""
    from canter.experiment.launch import make_launcher

    counts = {"workers": optional_count("--workers", workers), "threads": optional_count("--threads", threads)}
    return make_launcher(name or "local", address=address, **counts)


def refuse_launcher(
    advice: str, name: str | None, address: str | None, workers: str | None, threads: str | None
) -> None:
    for flag, value in {"--launcher": name, "--address": address, "--workers": workers, "--threads": threads}.items():
        if value is not None:
            raise RunError(f"{flag} is for several seeds. {advice}")
