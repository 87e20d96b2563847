"""`canter resume`."""

from pathlib import Path
from typing import Annotated

import typer

from canter.cli.parameters import Trust
from canter.cli.train import go_on_with
from canter.experiment.errors import RunError, shown
from canter.experiment.folder import open_run


def resume(
    folder: Annotated[Path, typer.Argument(metavar="RUN", help="The folder of a run that was stopped or killed.")],
    trust: Trust = False,
) -> None:
    """Go on with a run from its last checkpoint, to the result that it would have had."""
    run = open_run(folder)
    if run.is_finished:
        raise RunError(f"{run.folder} is finished, so there is nothing to resume. For more steps, train a new run.")

    from canter.experiment.environments import names_a_module, resolve_env

    if names_a_module(run.settings.env) and not trust:
        raise RunError(
            f"{run.folder} uses {shown(run.settings.env)}, which imports that module. "
            "If you trust where it came from, add --trust."
        )
    resolve_env(run.settings.env)
    go_on_with(run)
