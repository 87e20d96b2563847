"""Several seeds of one run, through a launcher, and the table that sums them up."""

import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import typer

from canter.cli.output import complain, counted, for_shell, number, say, say_facts, say_table
from canter.cli.plot import draw_after_training
from canter.cli.signals import signal_behind
from canter.experiment.aggregate import estimate
from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.curves import Group
from canter.experiment.errors import RunError
from canter.experiment.folder import SEEDS_LOCK, Run, check_unused, sole_writer
from canter.experiment.running import RunJob, RunResult, result_of
from canter.experiment.seed_folder import SeedFolder, claim_seeds, is_seed_folder
from canter.experiment.settings import Settings, needs_trust, writes_elsewhere
from canter.log.reading import LogError


def train_seeds(settings: Settings, count: int, folder: Path, launcher: Any) -> None:
    """`settings` are from the user's own command, and have the first seed."""
    with sole_writer(folder, SEEDS_LOCK):
        if not is_seed_folder(folder):
            check_unused(folder)  # another run may have just taken it
        seeds = claim_seeds(folder, settings, count)
        runs = [Run(run.folder, _as_asked(run, settings)) for run in seeds.runs(settings, count)]
        finish_seeds(seeds, runs, launcher, trust=True)


def _as_asked(run: Run, settings: Settings) -> Settings:
    return dataclasses.replace(
        run.settings, checkpoint_every=settings.checkpoint_every or run.settings.checkpoint_every
    )


def finish_seeds(seeds: SeedFolder, runs: list[Run], launcher: Any, trust: bool) -> None:
    """Trains those of `runs` that are not finished, and reports on all. The caller holds the folder."""
    settings, start = runs[0].settings, time.monotonic()
    jobs = [RunJob(run.settings, run.folder, trust) for run in runs if not run.is_finished]
    _introduce(runs, len(jobs))
    errors, stopped_by = _launch(jobs, launcher) if jobs else ({}, None)
    with _reader_may_be_gone():
        if stopped_by is not None:
            say(f"Stopped by {stopped_by.name}. What has been learned is saved.")
        elif jobs:
            seconds = time.monotonic() - start
            say(f"Finished {len(jobs) - len(errors):,} of {counted(len(jobs), 'run')} in {seconds:,.1f} s.")
        _report(seeds, runs, errors)
    resume = f"canter resume {for_shell(seeds.folder)}" + (" --trust" if needs_trust(settings) else "")
    if stopped_by is not None:
        with _reader_may_be_gone():
            say(f"To go on: {resume}")
        raise typer.Exit(128 + stopped_by)
    if errors:
        raise RunError(f"{_failures(runs, errors)} Once that is put right, `{resume}` finishes what is missing.")


def _launch(jobs: list[RunJob], launcher: Any) -> tuple[dict[Path, str], signal.Signals | None]:
    """Why each run failed that did, and the signal that stopped the rest, if one did."""
    errors = {}
    try:
        with launcher.open(total=len(jobs)) as pool:
            for job in jobs:
                pool.submit(job)
            for _ in jobs:
                if (outcome := pool.next_outcome()).error is not None:
                    errors[outcome.job.folder] = outcome.error
    except (KeyboardInterrupt, SystemExit) as stop:
        return errors, signal_behind(stop)
    return errors, None


@contextlib.contextmanager
def _reader_may_be_gone() -> Iterator[None]:
    """Ctrl-C ends a `tee` too, and the exit status should still tell of the runs."""
    with contextlib.suppress(BrokenPipeError):
        yield
        sys.stdout.flush()


def _introduce(runs: list[Run], missing: int) -> None:
    settings, seeds = runs[0].settings, [str(run.settings.seed) for run in runs]
    listed = ", ".join(seeds if len(seeds) <= 3 else [*seeds[:2], "...", seeds[-1]])
    what = f"{ALGORITHMS.get(settings.algorithm, settings.algorithm)} on {settings.env}"
    what += f" for {counted(settings.steps, 'step')}, with {counted(len(runs), 'seed')} ({listed})"
    if not missing:
        say(f"{runs[0].folder.parent} already holds {what}. Nothing is missing.")
        return
    say(f"Training {what}" + ("." if missing == len(runs) else f", of which {len(runs) - missing:,} finished earlier."))
    if settings.source:
        say(f"Using {settings.source}.")
    if len(runs) > 1 and (writes := writes_elsewhere(settings)):
        complain("warning", f"Every seed {writes}, so one may overwrite the files of another.")


def _failures(runs: list[Run], errors: dict[Path, str]) -> str:
    failed = [run for run in runs if run.folder in errors]
    first = failed[0]
    report = f" The traceback is in {first.error_file}." if first.error_file.is_file() else ""
    names = ", ".join(run.folder.name for run in failed)
    why = errors[first.folder] if len(failed) == 1 else f"In {first.folder.name}: {errors[first.folder]}"
    return f"{len(failed):,} of {counted(len(runs), 'run')} failed ({names}). {why}{report}"


def _report(seeds: SeedFolder, runs: list[Run], errors: dict[Path, str]) -> None:
    has_tests = any(run.settings.eval_every for run in runs)
    table = [["seed", "steps", "training", *(["test", "best test"] if has_tests else []), ""]]
    finished = []
    for run in runs:
        remark = f"failed: {errors[run.folder]}" if run.folder in errors else "" if run.is_finished else "not finished"
        try:
            result = result_of(run)
        except LogError as error:
            result, remark = RunResult(run.settings.seed, 0, None, None, None), remark or str(error)
        if result.last and result.last.cut_short and not remark:
            remark = f"{counted(result.last.cut_short, 'test episode')} cut short"
        tests = [each and each.mean for each in (result.last, result.best)] if has_tests else []
        scores = ["-" if score is None else number(score) for score in (result.training_return, *tests)]
        table.append([str(result.seed), f"{result.steps:,}", *scores, remark])
        finished += [result] if run.is_finished else []
    say_table(table)
    means = {
        "training return": _mean([each.training_return for each in finished if each.training_return is not None]),
        "test return": _mean([each.last.mean for each in finished if each.last is not None]),
    }
    say_facts({name: text for name, text in means.items() if text} | {"folder": str(seeds.folder)})
    if finished:
        draw_after_training([Group(seeds.folder, [run for run in runs if run.is_finished])], seeds.curve_file)


def _mean(scores: list[float]) -> str:
    if len(scores) < 2:
        return "".join(f"{number(score)}, from one seed, which gives no interval" for score in scores)
    value, low, high = estimate(scores)
    return f"{number(value)}, the mean of {len(scores):,} seeds (95% interval {number(low)} to {number(high)})"
