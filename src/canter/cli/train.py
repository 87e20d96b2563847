"""`canter train`."""

import dataclasses
from pathlib import Path
from typing import Annotated

import typer

from canter.cli import parameters as given
from canter.cli.environment import EnvKwargs, Imports
from canter.cli.loading import load_pytorch
from canter.cli.output import for_shell, say
from canter.cli.ranks import announce, follow
from canter.distributed.launch import rank, refuse_ranks, world_size
from canter.experiment.algorithms import algorithm_class, algorithm_name
from canter.experiment.errors import RunError, described
from canter.experiment.folder import (
    SEEDS_LOCK,
    Run,
    check_same,
    check_unused,
    claim_numbered,
    create_run,
    latest_numbered,
    open_run,
    run_folder_of,
    sole_writer,
)
from canter.experiment.seed_folder import MOST_SEEDS, is_seed_folder, open_seed_folder, seeds_for
from canter.experiment.seeds import drawn_seed
from canter.experiment.settings import Settings
from canter.experiment.values import as_count, parse_env_kwargs

_Out = Annotated[Path | None, typer.Option(metavar="DIR", help="The run folder. By default, a new one under runs/.")]
_Seeds = Annotated[
    str | None, typer.Option(metavar="N", help="Train this many seeds side by side, each in a folder under --out.")
]
_EvalEvery = Annotated[
    str | None,
    typer.Option(metavar="STEPS", help="Steps between evaluations, which choose best_model.zip. 0 for none."),
]
_Checkpoints = Annotated[bool, typer.Option(help="Save the whole run now and then, so that it can go on.")]
_CheckpointEvery = Annotated[
    str | None, typer.Option(metavar="STEPS", help="Steps between checkpoints. By default they go by the clock.")
]


def train(
    algorithm: given.AlgorithmArgument,
    env: given.EnvArgument,
    steps: given.Steps = None,
    seed: given.RunSeed = None,
    assignments: given.Assignments = None,
    out: _Out = None,
    *,
    variant: given.Variant = None,
    config: given.Config = None,
    tuned: given.Tuned = True,
    env_kwargs: EnvKwargs = None,
    imports: Imports = None,
    trust: given.TrustConfig = False,
    eval_every: _EvalEvery = None,
    eval_episodes: given.EvalEpisodes = None,
    checkpoints: _Checkpoints = True,
    checkpoint_every: _CheckpointEvery = None,
    seeds: _Seeds = None,
    launcher: given.LauncherName = None,
    address: given.Address = None,
    workers: given.Workers = None,
    threads: given.Threads = None,
) -> None:
    """Train an agent, and keep it in a run folder.

    Ctrl-C stops early and saves the run. `canter resume`, or the same command with the same --out, goes on with it.
    """
    if seeds is not None:
        refuse_ranks("--seeds")
    if rank():
        follow()
        return
    algorithm, total = algorithm_name(algorithm), given.optional_count("--steps", steps)
    options, env_arguments = given.typed_options(assignments, seed, variant), parse_env_kwargs(env_kwargs or [])
    upkeep = _Upkeep.typed(checkpoints, checkpoint_every, eval_every, eval_episodes)
    count = None if seeds is None else as_count("--seeds", seeds, 1, MOST_SEEDS)
    if count is None:
        given.refuse_launcher("Add --seeds N.", launcher, address, workers, threads)
    chosen = None if count is None else given.typed_launcher(launcher, address, workers, threads)
    out = out and out.expanduser()
    first_seed, earlier = (None, None) if out is None else _earlier_in(out, count is not None)
    default_seed = drawn_seed() if first_seed is None else first_seed

    from canter.experiment.environments import resolve_env

    if config is None:  # which may bring the environment in. A mistyped id need not wait for PyTorch
        env = resolve_env(env, imports or ())
    load_pytorch()

    from canter.experiment.training import resolve_settings

    config, modules = config and config.expanduser(), imports or ()
    resolved = resolve_settings(
        algorithm,
        env,
        total,
        options,
        config=config,
        tuned=tuned,
        env_kwargs=env_arguments,
        imports=modules,
        trust=trust,
        default_seed=default_seed,
    )
    settings = upkeep.added_to(resolved, earlier)
    if world_size() > 1 and not algorithm_class(algorithm)._shares_training:
        refuse_ranks(algorithm_class(algorithm).__name__)  # before there is a folder
    if count is None:
        _train_one(settings, out, earlier)
    else:
        from canter.cli.seeds import train_seeds

        if out is None:
            out, settings = _default_seed_folder(settings, count, is_drawn=settings.seed == default_seed)
        seeds_for(settings, count)  # which may refuse, before anything is written
        train_seeds(settings, count, out, chosen)


@dataclasses.dataclass(frozen=True)
class _Upkeep:
    """The flags that leave what is learned as it is. One that is not given is the earlier run's, or else a default."""

    checkpoints: bool
    checkpoint_every: int | None
    eval_every: int | None
    eval_episodes: int | None

    @classmethod
    def typed(cls, checkpoints: bool, every: str | None, eval_every: str | None, episodes: str | None) -> "_Upkeep":
        if every is not None and not checkpoints:
            raise RunError("--checkpoint-every and --no-checkpoints do not go together. Keep one.")
        interval = None if eval_every is None else as_count("--eval-every", eval_every, 0)
        if interval == 0 and episodes is not None:
            raise RunError("--eval-episodes and --eval-every 0 do not go together. Keep one.")
        counts = given.optional_count("--checkpoint-every", every), given.optional_count("--eval-episodes", episodes)
        return cls(checkpoints, counts[0], interval, counts[1])

    def added_to(self, settings: Settings, earlier: Settings | None) -> Settings:
        from canter.experiment.evaluating import default_interval

        settings = dataclasses.replace(
            settings,
            checkpoints=self.checkpoints,
            checkpoint_every=self.checkpoint_every,
            eval_episodes=self.eval_episodes or (earlier or settings).eval_episodes,
        )
        if self.eval_every is not None:
            return dataclasses.replace(settings, eval_every=self.eval_every or None)
        return dataclasses.replace(settings, eval_every=earlier.eval_every if earlier else default_interval(settings))


def _earlier_in(out: Path, has_seeds: bool) -> tuple[int | None, Settings | None]:
    """The first seed and the settings of what `out` holds. It raises if that is not of the kind asked for."""
    if run_folder_of(out) == out:
        if has_seeds:
            raise RunError(f"{out} already holds a single run, and --seeds needs a folder of its own.")
        settings = open_run(out).settings
        return settings.seed, settings
    if has_seeds and is_seed_folder(out):
        earlier = open_seed_folder(out)
        return earlier.seeds[0], next((run.settings for run in earlier.present().values()), None)
    check_unused(out)
    return None, None


def _train_one(settings: Settings, out: Path | None, earlier: Settings | None) -> None:
    from canter.cli.learning import go_on_with

    if out is None or earlier is None:
        go_on_with(create_run(settings, out), trust=True)
        return
    run = Run(out, earlier)
    check_same(run, settings)  # so the folder names no code but what the command does
    if run.is_finished:
        announce(None)
        say(f"{run.folder} already holds this run, and it is finished. See: canter eval {for_shell(run.folder)}")
    else:
        every = settings.checkpoint_every or earlier.checkpoint_every
        go_on_with(Run(out, dataclasses.replace(earlier, checkpoint_every=every)), trust=True)


def _default_seed_folder(settings: Settings, count: int, is_drawn: bool) -> tuple[Path, Settings]:
    """The latest folder under `runs` if this same command left it unfinished, and else a new one."""
    try:
        if is_seed_folder(latest := latest_numbered(settings)):
            earlier = open_seed_folder(latest)
            again = dataclasses.replace(settings, seed=earlier.seeds[0]) if is_drawn else settings
            earlier.check_same(again)
            if sum(run.is_finished for run in earlier.present().values()) < len(earlier.seeds) <= count:
                with sole_writer(latest, SEEDS_LOCK):
                    return latest, again
    except RunError:  # it has other settings, or is in use
        pass
    seeds_for(settings, count)
    try:
        return claim_numbered(settings), settings
    except OSError as error:
        raise RunError(f"Cannot write a run in runs ({described(error)}).") from error
