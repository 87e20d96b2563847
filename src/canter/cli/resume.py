"""`canter resume`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli import parameters as given
from canter.cli.loading import load_pytorch
from canter.cli.ranks import follow
from canter.distributed.launch import rank, refuse_ranks
from canter.experiment.errors import RunError
from canter.experiment.folder import SEEDS_LOCK, Run, check_from_command, open_run, sole_writer
from canter.experiment.seed_folder import is_seed_folder, open_seed_folder
from canter.experiment.settings import check_trusted


def resume(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run, or of several seeds.")],
    trust: given.Trust = False,
    launcher: given.LauncherName = None,
    address: given.Address = None,
    workers: given.Workers = None,
    threads: given.Threads = None,
) -> None:
    """Go on with a run from its last checkpoint, to the result that it would have had."""
    if rank():
        follow()
        return
    if is_seed_folder(folder := folder.expanduser()):
        refuse_ranks("A folder of several seeds")
        _resume_seeds(folder, given.typed_launcher(launcher, address, workers, threads), trust)
        return
    run = open_run(folder)
    given.refuse_launcher(f"{run.folder} is a single run.", launcher, address, workers, threads)
    if run.is_finished:
        raise RunError(f"{run.folder} is finished, so there is nothing to resume. For more steps, train a new run.")
    _prepare(run, trust)

    from canter.cli.learning import go_on_with

    go_on_with(run, trust)


def _prepare(run: Run, trust: bool) -> None:
    check_from_command(run)
    check_trusted(run.settings, run.folder, trust)
    load_pytorch()

    from canter.experiment.wrapping import scope_of

    scope_of(run.settings, trust=trust)  # an environment that is gone is one error, and not one for each seed


def _resume_seeds(folder: Path, launcher: Any, trust: bool) -> None:
    seeds = open_seed_folder(folder)
    present = list(seeds.present().values())
    if not present:
        raise RunError(f"{folder} has no run left to take the settings from. Give the `canter train` command again.")
    for run in present:
        if not run.is_finished or len(present) < len(seeds.seeds):
            _prepare(run, trust)

    from canter.cli.seeds import finish_seeds

    with sole_writer(folder, SEEDS_LOCK):
        finish_seeds(seeds, seeds.runs(present[0].settings, len(seeds.seeds)), launcher, trust)
