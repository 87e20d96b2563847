"""`canter tune`."""

import collections
import contextlib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from canter.cli import parameters as given
from canter.cli.environment import EnvKwargs, Imports
from canter.cli.output import counted, for_shell, number, say, say_facts, say_table
from canter.cli.parameters import option
from canter.cli.signals import signal_behind
from canter.experiment import tuning
from canter.experiment.algorithms import ALGORITHMS, algorithm_name
from canter.experiment.errors import RunError, shown
from canter.experiment.tuning.entry import further_seeds
from canter.experiment.tuning.methods import PRUNERS, SAMPLERS
from canter.experiment.values import as_count, parse_env_kwargs, spelled

if TYPE_CHECKING:
    from canter.experiment.tuning.results import SearchResult
    from canter.experiment.tuning.search import Search

_FRESH_SEEDS = 10
_SEARCH_HELP = (
    "Search this range, in place of the built-in space. Repeat it for more. For example: "
    "'learning_rate=log(1e-5,1e-2)', 'n_epochs=int(1,10)', 'batch_size=[32,64]'."
)
_CONFIRM_HELP = (
    "At the end, choose among the leaders on this many further seeds. By default one for ten trials, up to 5."
)


def tune(
    algorithm: given.AlgorithmArgument,
    env: given.EnvArgument,
    *,
    trials: Annotated[str, option("N", "Trials in all, with those that the study has already.")] = "50",
    steps: given.Steps = None,
    seeds: Annotated[str, option("N", "Runs in each trial. Its score is their mean.")] = "1",
    seed: given.RunSeed = None,
    out: Annotated[Path | None, option("DIR", "For the results. By default runs/tune_ALGORITHM_ENV.")] = None,
    assignments: given.Assignments = None,
    ranges: Annotated[list[str] | None, option("KEY=RANGE", _SEARCH_HELP, "--search")] = None,
    space: Annotated[Path | None, option("FILE", "A YAML file of ranges, as for --search.")] = None,
    extend: Annotated[bool, typer.Option("--extend", help="Search the built-in space as well as yours.")] = False,
    variant: given.Variant = None,
    config: given.Config = None,
    tuned: given.Tuned = True,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
    trust: given.TrustConfig = False,
    storage: Annotated[str | None, option("URL", "An Optuna database, or a file. By default one in --out.")] = None,
    study_name: Annotated[str | None, option("NAME", "The study's name in the storage.")] = None,
    sampler: Annotated[str, option("NAME", f"One of: {', '.join(SAMPLERS)}.")] = "tpe",
    pruner: Annotated[str, option("NAME", f"What stops poor trials early: {', '.join(PRUNERS)}.")] = "median",
    evaluations: Annotated[str, option("N", "How often a trial's first seed is evaluated, for pruning.")] = "5",
    eval_episodes: Annotated[str, option("N", "Test episodes in each evaluation.")] = "10",
    confirm: Annotated[str | None, option("N", _CONFIRM_HELP)] = None,
    timeout: Annotated[str | None, option("TIME", "Start no trial after this long: seconds, 30m or 2h.")] = None,
    launcher: given.LauncherName = None,
    address: given.Address = None,
    workers: given.Workers = None,
    threads: given.Threads = None,
) -> None:
    """Search for better settings, and write a config for `canter train`.

    The first trial has the settings that `canter train` would use, and what --set gives is held fixed. The same command
    again does only the trials that are missing.
    """
    if ranges and space is not None:
        raise RunError("--search and --space do not go together. Put all the ranges in one of them.")
    counts: dict[str, Any] = {"trials": trials, "steps": steps, "seeds": seeds}
    counts |= {"evaluations": evaluations, "eval_episodes": eval_episodes, "confirm": confirm}
    report = _Report(total := as_count("--trials", trials), further_seeds(confirm, total) > 0)
    try:
        result = tuning.tune(
            algorithm_name(algorithm),
            env,
            options=given.typed_options(assignments, seed, variant),
            space=_typed_ranges(ranges) if ranges else space,
            extend=extend,
            config=config,
            tuned=tuned,
            env_kwargs=parse_env_kwargs(env_kwargs),
            imports=imports or (),
            trust=trust,
            out=out,
            storage=storage,
            study_name=study_name,
            sampler=sampler,
            pruner=pruner,
            timeout=timeout,
            launcher=given.typed_launcher(launcher, address, workers, threads),
            on_start=report.introduce,
            **counts,
        )
    except (KeyboardInterrupt, SystemExit) as stop:
        if report.search is None:
            raise
        by = signal_behind(stop)
        with contextlib.suppress(BrokenPipeError):  # Ctrl-C ends a `tee` too
            report.conclude(report.search.result(), f"Stopped by {by.name}")
        raise typer.Exit(128 + by) from None
    report.conclude(result, "Stopped by --timeout")


def _typed_ranges(assignments: list[str]) -> dict[str, str]:
    ranges = {}
    for assignment in assignments:
        key, _, text = (part.strip() for part in assignment.partition("="))
        if not (key and text):
            raise RunError(f"--search takes key=range, such as 'gamma=uniform(0.9,1)', and not {shown(assignment)}.")
        if key in ranges:
            raise RunError(f"--search has {shown(key)} twice. Keep one.")
        ranges[key] = text
    return ranges


class _Report:
    def __init__(self, trials: int, confirms: bool) -> None:
        self.search: Search | None = None
        self._trials, self._confirms = trials, confirms

    def introduce(self, search: "Search") -> None:
        self.search, base = search, search.base
        if search.done >= self._trials:
            say(f"{search.home.folder} has {counted(search.done, 'trial')} already. For more, raise --trials.")
            return
        each = f"{counted(len(search.seeds), 'seed')} from {base.seed} and {counted(base.steps, 'step')}"
        say(
            f"Tuning {ALGORITHMS[base.algorithm]} on {base.env}: {counted(self._trials, 'trial')}, each with {each}"
            + (f", of which {search.done:,} finished earlier." if search.done else ".")
        )
        say(f"Starting from {base.source or 'the default settings'}, and searching:")
        say_facts(search.space.describe())

    def conclude(self, result: "SearchResult", if_short: str) -> None:
        states = collections.Counter(trial.state for trial in result.trials)
        tally = ", ".join(f"{states[state]:,} {state}" for state in ("complete", "pruned", "failed") if states[state])
        if self.search is not None and self.search.done < self._trials:
            say(f"{if_short} after {self.search.done:,} of {counted(self._trials, 'trial')}. The same command goes on.")
        if (best := result.best) is None or result.settings is None:
            say("No trial is complete yet, so no config is written.")
            return
        if self._confirms and not best.further_scores:
            say("The leaders have not been confirmed. The same command goes on with that.")
        facts = {"trials": tally, "best": f"{number(best.score or 0.0)}, trial {best.number}"}
        if (base := result.base) is not None and base.state != "unfinished":
            facts["base settings"] = f"failed: {base.error}" if base.score is None else number(base.score)
        if best.further_scores:
            facts["best"] = f"trial {best.number}, chosen on {counted(len(best.further_scores), 'further seed')}"
        say("Result, as the mean test return:")
        say_facts(facts | {"config": str(result.config_file), "table": str(result.table_file)})
        if best.further_scores:
            _say_leaders(result)
        if not best.options:
            say("No trial has beaten the base settings, so the config holds those.")
        else:
            say("The best trial has:")
            say_facts({key: _brief(value) for key, value in best.options.items()})
            say("Its score is optimistic: the best of many trials has had luck with its seeds and test episodes.")
            if not (best.further_scores or self._confirms):
                say("It may even be worse than the base settings. Add --confirm 5 to test the leaders on more seeds.")
        say("Next, on seeds that the search has not seen:")
        say(f"  {_train_command(result)}")


def _say_leaders(result: "SearchResult") -> None:
    rows = [["trial", "in the search", "on further seeds", ""]]
    for trial in result.trials:
        if trial.score is not None and trial.confirmed_score is not None:
            remark = "the base settings" if trial.is_base else ""
            rows.append([str(trial.number), number(trial.score), number(trial.confirmed_score), remark])
    say("The leaders:")
    say_table(rows)


def _brief(value: Any) -> str:
    form, joint, rest = spelled(value).rpartition("_")
    if isinstance(value, float) or (form in ("lin", "normal", "ou") and isinstance(value, str)):
        with contextlib.suppress(ValueError):
            return f"{form}{joint}{float(rest):.4g}"
    return spelled(value)


def _train_command(result: "SearchResult") -> str:
    assert result.settings is not None
    words = [f"canter train {result.settings.algorithm} {for_shell(result.settings.env)}"]
    words += [f"--config {for_shell(result.config_file)}"]
    words += [f"--import {for_shell(module)}" for module in result.settings.imports]
    return " ".join([*words, f"--seeds {_FRESH_SEEDS} --seed {result.fresh_seed}"])
