"""`canter train`."""

from __future__ import annotations

import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli.output import complain, counted, for_shell, number, say, say_facts
from canter.experiment.algorithms import ALGORITHMS, algorithm_name
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run, check_unused, create_run
from canter.experiment.values import as_count, as_seed, parse_assignments

if TYPE_CHECKING:
    from canter.cli.learning import Outcome

_SET_HELP = (
    "Any argument of the algorithm, or n_envs, normalize or atari. Repeat it for more. For example: "
    "learning_rate=lin_3e-4, n_envs=8, policy_kwargs.net_arch=[32,32], policy_kwargs.activation_fn=ReLU."
)


def train(
    algorithm: Annotated[str, typer.Argument(metavar="ALGORITHM", help=f"One of: {', '.join(ALGORITHMS)}.")],
    env: Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or module:Name-v0 for your own.")],
    steps: Annotated[str, typer.Option(metavar="N", help="Steps to train for, over all environments.")] = "100_000",
    seed: Annotated[str | None, typer.Option(metavar="S", help="By default one is drawn, and recorded.")] = None,
    assignments: Annotated[list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET_HELP)] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new one under runs/.")
    ] = None,
) -> None:
    """Train an agent, and keep it in a run folder.

    Ctrl-C stops early and saves what has been learned.
    """
    algorithm, total, options = algorithm_name(algorithm), as_count("--steps", steps), _options(assignments, seed)
    if out is not None:
        check_unused(out := out.expanduser())

    from canter.experiment.environments import resolve_env

    env = resolve_env(env)

    from canter.cli.learning import learn_and_save
    from canter.experiment.training import build_model, resolve_settings

    run = create_run(resolve_settings(algorithm, env, total, options), out)
    model = build_model(run)
    say(
        f"Training {ALGORITHMS[algorithm]} ({run.settings.options['policy']}) on {env} "
        f"for {counted(total, 'step')}, with seed {run.settings.seed}."
    )
    outcome = learn_and_save(run, model)
    _summarise(run, model, outcome)
    _draw_curve(run)
    say("Next:")
    for command in ("eval {}", "play {}", "play {} --video agent.mp4"):
        say(f"  canter {command.format(for_shell(run.folder))}")
    if outcome.stopped_by is not None:
        raise typer.Exit(128 + outcome.stopped_by)


def _options(assignments: list[str] | None, seed: str | None) -> dict[str, Any]:
    options = parse_assignments(assignments or [])
    if seed is not None:
        if "seed" in options:
            raise RunError("The seed is given twice, by --seed and by --set. Keep one.")
        options["seed"] = as_seed("--seed", seed)
    return options


def _summarise(run: Run, model: Any, outcome: Outcome) -> None:
    steps = counted(model.num_timesteps, "step")
    if outcome.stopped_by is None:
        say(f"Finished after {steps}.")
    else:
        say(f"Stopped by {outcome.stopped_by.name} after {steps}. What has been learned is saved.")
    returns = [float(episode["r"]) for episode in model.ep_info_buffer or ()]
    mean = returns and f"{number(statistics.fmean(returns))}, the mean of the last {counted(len(returns), 'episode')}"
    say_facts(
        {
            "return": mean or "no episode has ended yet",
            "speed": f"{model.num_timesteps / outcome.seconds:,.0f} steps/s, for {outcome.seconds:,.1f} s",
            "back end": _back_end(model),
            "folder": str(run.folder),
        }
    )


def _back_end(model: Any) -> str:
    pieces = model.backend_report().pieces
    eager = {name: piece.detail for name, piece in pieces.items() if piece.backend == "eager"}
    if not eager:
        return f"replay, on {model.device}" if pieces else "nothing has run"
    reasons = "; ".join(dict.fromkeys(eager.values()))
    which = "eager" if len(eager) == len(pieces) else f"replay, but eager for {', '.join(eager)}"
    return f"{which}, on {model.device} ({reasons})"


def _draw_curve(run: Run) -> None:
    from canter.experiment.curves import save_curves

    try:
        save_curves([run], run.curve_file)
    except Exception as error:  # the model is saved, and that is what counts
        complain("note", f"No learning curve was drawn: {described(error)}")
    else:
        say(f"The learning curve is in {run.curve_file}")
