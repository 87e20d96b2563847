"""`canter train`."""

from __future__ import annotations

import dataclasses
import statistics
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli.output import complain, counted, for_shell, number, say, say_facts
from canter.experiment.algorithms import ALGORITHMS, algorithm_name
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run, check_unused, create_run, open_run, run_folder_of, sole_writer
from canter.experiment.settings import Settings, differences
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
    *,
    checkpoints: Annotated[bool, typer.Option(help="Save the whole run now and then, so that it can go on.")] = True,
    checkpoint_every: Annotated[
        str | None, typer.Option(metavar="STEPS", help="Steps between checkpoints. By default they go by the clock.")
    ] = None,
) -> None:
    """Train an agent, and keep it in a run folder.

    Ctrl-C stops early and saves the run. `canter resume`, or the same command with the same --out, goes on with it.
    """
    algorithm, total, options = algorithm_name(algorithm), as_count("--steps", steps), _options(assignments, seed)
    every = None if checkpoint_every is None else as_count("--checkpoint-every", checkpoint_every)
    if every is not None and not checkpoints:
        raise RunError("--checkpoint-every and --no-checkpoints do not go together. Keep one.")
    earlier = None
    if out is not None:
        if run_folder_of(out := out.expanduser()) == out:
            earlier = open_run(out)
        else:
            check_unused(out)
    if earlier is not None and options.get("seed") is None:
        options["seed"] = earlier.settings.seed

    from canter.experiment.environments import resolve_env

    env = resolve_env(env)

    from canter.experiment.training import resolve_settings

    settings = resolve_settings(algorithm, env, total, options)
    settings = dataclasses.replace(settings, checkpoints=checkpoints, checkpoint_every=every)
    if earlier is None:
        go_on_with(create_run(settings, out))
    else:
        _train_again(earlier, settings)


def _train_again(run: Run, settings: Settings) -> None:
    if changed := differences(run.settings, settings):
        raise RunError(
            f"{run.folder} already holds a run with other settings: {'; '.join(changed)}. "
            "Put them back to go on with it, or choose a new folder."
        )
    if run.is_finished:
        say(f"{run.folder} already holds this run, and it is finished. See: canter eval {for_shell(run.folder)}")
    elif run.settings.checkpoints and not settings.checkpoints:
        raise RunError(f"{run.folder} already holds a run with checkpoints. To go on, leave out --no-checkpoints.")
    else:
        every = settings.checkpoint_every or run.settings.checkpoint_every
        go_on_with(Run(run.folder, dataclasses.replace(run.settings, checkpoint_every=every)))


def go_on_with(run: Run) -> None:
    """Trains a run to its end, from its newest checkpoint if it has one."""
    from canter.cli.learning import learn_and_save, resume_command
    from canter.experiment.saved import steps_in
    from canter.experiment.training import build_model
    from canter.training.resume import newest_checkpoint

    settings = run.settings
    with sole_writer(run.folder):
        if run.is_finished:
            raise RunError(f"Another process has just finished {run.folder}.")
        newest = newest_checkpoint(run.checkpoints) if settings.checkpoints else None
        if newest is None and run.progress_file.is_file() and run.progress_file.stat().st_size:
            cause = "they have been deleted" if settings.checkpoints else "it was made without them"
            raise RunError(
                f"{run.folder} already holds a run, and no checkpoint to go on from: {cause}. "
                "Choose a new folder, or delete that one first."
            )
        model, first_step = build_model(run), 0 if newest is None else steps_in(newest)
        say(
            f"{'Resuming' if newest else 'Training'} {type(model).__name__} ({settings.options.get('policy')}) "
            f"on {settings.env} for {counted(settings.steps, 'step')}, with seed {settings.seed}"
            + (f", from step {first_step:,}." if first_step else ".")
        )
        outcome = learn_and_save(run, model, first_step)
        _summarise(run, model, outcome)
        _draw_curve(run)
    say("Next:")
    if outcome.stopped_by is not None and settings.checkpoints:
        say(f"  {resume_command(run)}")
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
