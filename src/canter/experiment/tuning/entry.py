"""`tune`: from what the user asks for to a finished search."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from canter.experiment.errors import RunError, shown
from canter.experiment.folder import RUNS
from canter.experiment.launch import make_launcher
from canter.experiment.seeds import drawn_seed, seeds_for
from canter.experiment.tuning.methods import PRUNERS, SAMPLERS, method_name
from canter.experiment.values import as_count, as_number
from canter.log.optional import require_installed

if TYPE_CHECKING:
    from canter.experiment.tuning.results import SearchResult
    from canter.experiment.tuning.search import Search

PathLike = str | os.PathLike[str]
_MOST = 10_000
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}


def tune(
    algorithm: str,
    env: str,
    *,
    trials: int = 50,
    steps: int | None = None,
    seeds: int = 1,
    seed: int | None = None,
    options: Mapping[str, Any] | None = None,
    space: Mapping[str, Any] | PathLike | Callable[[Any], Mapping[str, Any]] | None = None,
    extend: bool = False,
    config: PathLike | None = None,
    tuned: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    imports: Sequence[str] = (),
    trust: bool = False,
    out: PathLike | None = None,
    storage: PathLike | None = None,
    study_name: str | None = None,
    sampler: Any = "tpe",
    pruner: Any = "median",
    evaluations: int = 5,
    eval_episodes: int = 10,
    confirm: int | None = None,
    timeout: float | str | None = None,
    launcher: Any = "local",
    workers: int | None = None,
    address: str | None = None,
    threads: int | None = None,
    show_progress: bool = True,
    on_start: "Callable[[Search], None] | None" = None,
) -> "SearchResult":
    """Searches for the settings with the highest return after `steps` steps, as `canter tune` does.

    The first trial has the base settings, which are those that `canter train` would use with the same `options`,
    `config`, `tuned`, `env_kwargs`, `imports` and `trust`. The same call again does only the trials that are missing.

    :param trials: how many the study is to have, with those that it has already.
    :param seeds: runs a trial. Every trial has the same seeds, and its score is the mean over them.
    :param seed: of the first run, and of the sampler. By default the study's own, or else one is drawn.
    :param options: settings to hold fixed, as `--set` takes them.
    :param space: in place of the built-in one: ranges by key, a YAML file of those, or a function from an
        `optuna.Trial` to options.
    :param extend: search the built-in space too, but for the keys that `space` has ranges for.
    :param out: the folder for the results; by default one under `runs`, named after the study.
    :param storage: an Optuna database's URL, or a file; by default a journal file in `out`.
    :param sampler: "tpe", "random" or an Optuna sampler.
    :param pruner: "median", "halving", "none" or an Optuna pruner.
    :param evaluations: how many times the first seed of a trial is evaluated, evenly over its steps.
    :param confirm: at the end, train the five best trials and the base settings on this many further seeds each, and
        choose among them by those alone. By default one seed for every ten trials, up to five.
    :param timeout: start no trial after this many seconds, or a time such as "30m".
    :param launcher: with `workers`, `address` and `threads`, as for `make_launcher`.
    :param on_start: called with the search when all is checked, before the first trial.
    """
    trials, seconds = as_count("--trials", trials), None if timeout is None else _as_seconds("--timeout", timeout)
    seeds, evaluations = as_count("--seeds", seeds, most=_MOST), as_count("--evaluations", evaluations, most=_MOST)
    eval_episodes, confirm = as_count("--eval-episodes", eval_episodes), further_seeds(confirm, trials)
    steps = None if steps is None else as_count("--steps", steps)
    sampler = method_name("sampler", sampler, SAMPLERS) if isinstance(sampler, str) else sampler
    pruner = method_name("pruner", pruner, PRUNERS) if isinstance(pruner, str) else pruner
    launcher = make_launcher(launcher, workers=workers, address=address, threads=threads)
    require_installed("optuna", "tune", purpose="tuning")

    from canter.experiment.config import entry_of
    from canter.experiment.training import resolve_settings
    from canter.experiment.tuning.search import Search
    from canter.experiment.tuning.space import fixed_options, make_space
    from canter.experiment.tuning.study import Terms, open_home

    fixed, file = fixed_options(options or {}, env_kwargs, seed), None if config is None else Path(config)
    source: dict[str, Any] = {"config": file, "tuned": tuned, "imports": imports, "trust": trust}
    base = resolve_settings(algorithm, env, steps, fixed, **source, default_seed=(drawn := drawn_seed()))
    base = dataclasses.replace(base, eval_episodes=eval_episodes)
    entry_of(base)  # this and the next may refuse, and should do so before anything is written
    seeds_for(base, seeds + confirm + 1)
    chosen = make_space(base, fixed, space, extend, trust)

    usual = f"{base.algorithm}_{base.env.rpartition(':')[2]}"
    folder = RUNS / re.sub(r"[^\w.-]+", "-", f"tune_{study_name or usual}") if out is None else Path(out).expanduser()
    with open_home(folder, storage, study_name, usual) as home:
        if home.earlier is not None and base.seed == drawn:
            chosen = dataclasses.replace(chosen, base=dataclasses.replace(base, seed=home.earlier.base.seed))
        search = Search(home, Terms(chosen.base, seeds, evaluations, chosen.describe()), chosen, sampler, pruner)
        if on_start is not None:
            on_start(search)
        search.run(trials, confirm, launcher, seconds, show_progress)
        return search.result()


def further_seeds(confirm: Any, trials: int) -> int:
    """The more trials there are, the luckier is the best, and the less of the whole do further seeds cost."""
    return min(trials // 10, 5) if confirm is None else as_count("--confirm", confirm, 0, _MOST)


def _as_seconds(name: str, value: Any) -> float:
    text = str(value).strip().lower()
    count, unit = (text[:-1], text[-1]) if text[-1:] in _SECONDS_IN else (text, "s")
    if (seconds := as_number(count)) is None or seconds <= 0:
        raise RunError(f"{name} must be a time above 0, such as 90 (seconds), 30m or 2h, not {shown(value)}.")
    return seconds * _SECONDS_IN[unit]
