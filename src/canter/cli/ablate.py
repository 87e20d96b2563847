"""`canter ablate`."""

import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli import parameters as given
from canter.cli.environment import EnvKwargs, Imports
from canter.cli.loading import load_pytorch
from canter.cli.output import complain, counted, for_shell, number, say, say_facts, say_table
from canter.cli.parameters import option
from canter.cli.signals import signal_behind
from canter.experiment.errors import RunError
from canter.experiment.values import parse_env_kwargs, spelled

if TYPE_CHECKING:
    from canter.experiment.ablating.effects import Effect
    from canter.experiment.ablating.plan import Plan
    from canter.experiment.ablating.results import Ablation
    from canter.experiment.aggregate import Estimate

_FEW_SEEDS = 5
_SCORE_HELP = "training: the mean return of a run's last 100 episodes. test: that of its last model, in a test."


def ablate(
    algorithm: Annotated[str, typer.Argument(metavar="ALGORITHM", help="ppo, maskableppo or recurrentppo.")],
    envs: Annotated[list[str], typer.Argument(metavar="ENV...", help="Gymnasium ids, or module:Name-v0.")],
    *,
    start: Annotated[str, option("VARIANT", "The variant to change.", "--from")],
    end: Annotated[str, option("VARIANT", "The variant whose values it is given, one at a time.", "--to")],
    seeds: Annotated[str, option("N", "Runs of each setting on each task.")] = "10",
    steps: Annotated[str | None, option("N", "Steps of each run; 100,000 by default.")] = None,
    seed: given.RunSeed = None,
    out: Annotated[Path | None, option("DIR", "For the runs and results. By default runs/ablate_FROM_TO.")] = None,
    only: Annotated[list[str] | None, option("OPTION", "Change only this option. Repeat it for more.")] = None,
    assignments: Annotated[list[str] | None, option("KEY=VALUE", "Hold a setting in every run.", "--set")] = None,
    score: Annotated[str, option("NAME", _SCORE_HELP)] = "training",
    margin: Annotated[str | None, option("RETURN", "Call an effect equivalent if it is shown to be smaller.")] = None,
    eval_episodes: Annotated[str, option("N", "Episodes in each run's final test.")] = "10",
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")] = False,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
    trust: Annotated[bool, typer.Option("--trust", help="Let --set name any class.")] = False,
    launcher: given.LauncherName = None,
    address: given.Address = None,
    workers: given.Workers = None,
    threads: given.Threads = None,
) -> None:
    """Change one option at a time between two variants of PPO, and measure each one's effect.

    The same command again trains only the runs that are missing.
    """
    options, chosen = given.typed_options(assignments, seed), given.typed_launcher(launcher, address, workers, threads)
    load_pytorch()

    from canter.experiment.ablating.entry import ablate

    numbers: dict[str, Any] = {"seeds": seeds, "steps": steps, "margin": margin, "eval_episodes": eval_episodes}
    try:
        result = ablate(
            algorithm,
            envs,
            start=start,
            end=end,
            only=[name for names in only or () for name in names.split(",")],
            options=options,
            score=score,
            env_kwargs=parse_env_kwargs(env_kwargs),
            imports=imports or (),
            trust=trust,
            out=out,
            launcher=chosen,
            show_progress=not as_json,
            on_start=None if as_json else _introduce,
            **numbers,
        )
    except (KeyboardInterrupt, SystemExit) as stop:
        by = signal_behind(stop)
        complain("stopped", f"by {by.name}. The same command goes on.")
        raise typer.Exit(128 + by) from None
    is_drawn = _draw(result)
    if as_json:
        typer.echo(json.dumps(result.to_dict(), indent=1, allow_nan=False))
    else:
        _report(result, is_drawn)
    for folder, why in result.failures.items():
        raise RunError(
            f"{counted(len(result.failures), 'run')} failed, and the effects leave out those seeds. In {folder}: "
            f"{why} Once that is put right, the same command finishes what is missing."
        )


def _introduce(plans: list["Plan"], missing: int) -> None:
    start, end = plans[0].start, plans[0].end
    say(f"From {start.variant} to {end.variant}, for {counted(start.steps, 'step')} from seed {start.seed}:")
    say_facts({plan.env: f"{counted(len(plan.trained()) - 2, 'option')} to change one at a time" for plan in plans})
    say(f"Training {counted(missing, 'run')}." if missing else "All the runs are finished already.")


def _draw(result: "Ablation") -> bool:
    from canter.experiment.ablating.results import draw

    if not any(effect.gains for effect in result.effects):
        return False
    try:
        draw(result)
    except ImportError:  # the plot extra
        return False
    return True


def _report(result: "Ablation", is_drawn: bool) -> None:
    from canter.experiment.ablating.results import SCORES

    say(f"Effects on the {SCORES[result.score]}, over {counted(result.seeds, 'seed')}, with 95% intervals.")
    for env, levels in result.levels.items():
        say()
        say(f"{env}: " + ", ".join(f"{name} scores {_interval(level)}" for name, level in levels.items()))
        say_table([["option", "from", "to", "effect", "Holm's p", ""], *map(_row, result.effects_on(env))])
    say()
    tests = sum(effect.is_tested for effect in result.effects)
    say(f"Verdicts are from paired t tests, corrected for all {tests:,}. Inconclusive does not mean that there is no")
    say("effect: the interval says how large it may be. The interaction is all at once, less the single effects.")
    if result.seeds < _FEW_SEEDS:
        complain("warning", f"With fewer than {_FEW_SEEDS} seeds, intervals rest on scores being normal. Use more.")
    variants = " ".join(for_shell(result.folder / name) for name in (result.start, result.end))
    files = {"table": str(result.table_file)} | ({"picture": str(result.picture_file)} if is_drawn else {})
    say_facts(files | {"learning curves": f"canter compare {variants}"})


def _interval(estimate: "Estimate | None") -> str:
    if estimate is None:
        return ""
    value, low, high = estimate
    return number(value) + ("" if math.isnan(low) else f" ({number(low)} to {number(high)})")


def _row(effect: "Effect") -> list[str]:
    words = {"identical": "the same score on every seed", "not run": ""}.get(effect.verdict, effect.verdict)
    if effect.is_equivalent and effect.verdict != "equivalent":
        words += ", but by less than the margin"
    values = [spelled(value) for value in (effect.old, effect.new)] if effect.old != effect.new else ["", ""]
    p = "" if effect.p_holm is None else f"{effect.p_holm:.2g}"
    return [effect.option, *values, _interval(effect.gain), p, "; ".join(filter(None, [words, effect.remark]))]
