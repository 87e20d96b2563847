"""`train` and `resume` under `torchrun`: rank 0 does what the command says, and the others help with its run."""

import contextlib
import signal

import typer

from canter.cli.loading import load_pytorch
from canter.distributed import RankError, rank, world_size
from canter.experiment.errors import RunError, described
from canter.experiment.folder import Run


def announce(run: Run | None, trust: bool = False) -> tuple[Run | None, bool]:
    """Returns rank 0's arguments. It alone draws a seed and numbers a folder. None says that there is nothing to do."""
    if world_size() == 1:
        return run, trust
    load_pytorch()

    from canter.distributed.group import together

    try:
        with together() as group:
            return group.broadcast("the choice of a run", (run, trust))
    except RankError as error:
        raise RunError(str(error)) from error


def follow() -> None:
    """Trains in rank 0's run. Of the folder, it writes only its own monitor files and checkpoints."""
    run, trust = announce(None)
    if run is None:
        return

    from canter.experiment.running import learn_run
    from canter.experiment.training import build_callbacks, make_model

    model = make_model(run.settings, trust=trust, monitor_dir=run.logs)
    with contextlib.closing(model.env):
        if not run.settings.checkpoints:  # rank 0 then stops between two steps, and takes the others with it
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, _second_signal_ends)
        try:
            learn_run(run, model, build_callbacks(run.settings, trust=trust))
        except KeyboardInterrupt:
            raise typer.Exit(128 + signal.SIGINT) from None
        except RankError as error:
            raise RunError(str(error)) from error
        except Exception as error:
            raise RunError(f"Training failed on rank {rank()}: {type(error).__name__}: {described(error)}.") from error


def _second_signal_ends(number: int, _: object) -> None:
    signal.signal(number, signal.SIG_DFL)
