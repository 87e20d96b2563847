"""`ablate`: from what the user asks for to trained runs and their effects."""

import dataclasses
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from canter.experiment.ablating.effects import Scores, adjusted, effects_on
from canter.experiment.ablating.plan import Common, Plan, file_name, make_plan
from canter.experiment.ablating.results import SCORES, Ablation, write_table
from canter.experiment.aggregate import estimate
from canter.experiment.config.names import choose
from canter.experiment.errors import RunError, folded, shown, suggestion, with_option
from canter.experiment.folder import RUNS, SEEDS_FILE, SEEDS_LOCK, Run, check_unused, sole_writer
from canter.experiment.launch import make_launcher
from canter.experiment.running import RunJob, result_of
from canter.experiment.seed_folder import MOST_SEEDS, SeedFolder, claim_seeds, is_seed_folder, open_seed_folder
from canter.experiment.seeds import drawn_seed
from canter.experiment.settings import Settings
from canter.experiment.values import as_count, as_number, as_seed
from canter.experiment.variants import variant_name


class _Job(RunJob):
    @property
    def name(self) -> str:
        return "/".join(self.folder.parts[-3:])


def ablate(
    algorithm: str,
    envs: str | Sequence[str],
    *,
    start: str,
    end: str,
    seeds: int = 10,
    steps: int | None = None,
    seed: int | None = None,
    only: Sequence[str] = (),
    options: Mapping[str, Any] | None = None,
    score: str = "training",
    margin: float | None = None,
    eval_episodes: int = 10,
    env_kwargs: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    out: str | os.PathLike[str] | None = None,
    launcher: Any = "local",
    workers: int | None = None,
    address: str | None = None,
    threads: int | None = None,
    show_progress: bool = True,
    on_start: Callable[[list[Plan], int], None] | None = None,
) -> Ablation:
    """Trains two variants, and the first with each differing option changed alone, as `canter ablate` does.

    The same call again trains only the runs that are missing. A run that fails stops no other, and is in `failures`.

    :param start: the variant to change, and `end` the one whose values it is given.
    :param seed: the first. By default that of the runs in `out`, or else one is drawn.
    :param only: the options to change; by default all that differ.
    :param options: settings to hold the same in every run, as `--set` takes them.
    :param score: "training", the mean return of a run's last 100 episodes, or "test", that of its last model.
    :param margin: an effect that is shown to be smaller than this, in units of return, is called equivalent.
    :param out: by default a folder under `runs`, named after the variants.
    :param launcher: with `workers`, `address` and `threads`, as for `make_launcher`.
    :param on_start: called when all is checked, with each task's plan and the number of runs that are missing.
    """
    start, end, score = variant_name(start), variant_name(end), choose("--score", score, {key: key for key in SCORES})
    if start == end:
        raise RunError(f"--from and --to are both {start}, so there is nothing to change.")
    seeds, margin = as_count("--seeds", seeds, 2, MOST_SEEDS), _as_margin(margin)
    launcher = make_launcher(launcher, workers=workers, address=address, threads=threads)
    folder = RUNS / f"ablate_{start}_{end}" if out is None else Path(out).expanduser()
    held = _with_seed(options or {}, seed, _earlier_seed(folder))
    steps = None if steps is None else as_count("--steps", steps)
    common = Common(algorithm, steps, held, env_kwargs, imports, trust, as_count("--eval-episodes", eval_episodes))
    plans = _plans(common, [envs] if isinstance(envs, str) else envs, start, end, [*map(folded, only)])

    with sole_writer(folder, SEEDS_LOCK):
        arms = _claimed(folder, plans, seeds)
        jobs = [  # seed by seed, so that an ablation that is stopped has whole pairs
            _Job(dataclasses.replace(settings, seed=place.seeds[index]), place.folder_of(place.seeds[index]), True)
            for index in range(seeds)
            for settings, place in arms.values()
        ]
        jobs = [job for job in jobs if not Run(job.folder, job.settings).is_finished]
        if on_start is not None:
            on_start(plans, len(jobs))
        outcomes = launcher.run(jobs, show_progress=show_progress) if jobs else []
        failures = {outcome.job.folder: outcome.error for outcome in outcomes if outcome.error is not None}
        levels, effects = {}, []
        for plan in plans:
            scores: Scores = {name: _scores(*arms[plan.env, name], seeds, score) for name in plan.trained()}
            levels[plan.env] = {name: estimate(scores[name].values()) for name in (start, end) if scores[name]}
            effects += effects_on(plan, scores, seeds)
        result = Ablation(folder, start, end, score, seeds, margin, levels, adjusted(effects, margin), failures)
        write_table(result)
    return result


def _as_margin(margin: Any) -> float | None:
    if margin is not None and not 0 < (as_number(margin) or 0) < math.inf:
        raise RunError(f"--margin must be a number above 0, in units of return, not {shown(margin)}.")
    return None if margin is None else as_number(margin)


def _earlier_seed(folder: Path) -> int | None:
    """The first seed of the runs in `folder`. It raises if the folder holds something else."""
    if (file := next(folder.glob(f"*/*/{SEEDS_FILE}"), None)) is not None:
        return open_seed_folder(file.parent).seeds[0]
    if not any(folder.glob(f"{SEEDS_LOCK}/*")):  # or an ablation was killed as it began
        check_unused(folder)
    return None


def _with_seed(options: Mapping[str, Any], seed: int | None, earlier: int | None) -> dict[str, Any]:
    if "variant" in map(folded, options):
        raise RunError("The variants of an ablation are given by --from and --to, and not by --set.")
    held = with_option(options, "seed", None if seed is None else as_seed("--seed", seed))
    return held if "seed" in map(folded, held) else held | {"seed": drawn_seed() if earlier is None else earlier}


def _plans(common: Common, envs: Sequence[str], start: str, end: str, only: list[str]) -> list[Plan]:
    if not envs:
        raise RunError("An ablation needs at least one environment.")
    plans = [make_plan(common, env, start, end, only) for env in envs]
    names = [file_name(plan.env).lower() for plan in plans]
    if twice := [plan.env for index, plan in enumerate(plans) if names[index] in names[:index]]:
        raise RunError(f"{twice[0]} is given twice.")
    if unknown := [key for key in only if all(arm.change.option != key for plan in plans for arm in plan.arms)]:
        differing = {arm.change.option: None for env in envs for arm in make_plan(common, env, start, end, ()).arms}
        raise RunError(
            f"{start} and {end} do not differ in {shown(unknown[0])} here. {suggestion(unknown[0], differing)}"
        )
    return plans


def _claimed(folder: Path, plans: list[Plan], seeds: int) -> dict[tuple[str, str], tuple[Settings, SeedFolder]]:
    """By task and arm. Nothing is written unless all that the folder has is of these same settings."""
    wanted = {(plan.env, name): settings for plan in plans for name, settings in plan.trained().items()}
    places = {(env, name): folder / name / file_name(env) for env, name in wanted}
    for key, place in places.items():
        if is_seed_folder(place):
            open_seed_folder(place).check_same(wanted[key])
        else:
            check_unused(place)
    for place in places.values():
        place.mkdir(parents=True, exist_ok=True)
    return {key: (settings, claim_seeds(places[key], settings, seeds)) for key, settings in wanted.items()}


def _scores(settings: Settings, place: SeedFolder, seeds: int, score: str) -> dict[int, float]:
    """Those of the finished runs. One that ended no episode has none."""
    scores = {}
    for index, seed in enumerate(place.seeds[:seeds]):
        if (run := Run(place.folder_of(seed), settings)).is_finished:
            result = result_of(run)
            value = result.training_return if score == "training" else result.last and result.last.mean
            if value is not None and math.isfinite(value):
                scores[index] = value
    return scores
