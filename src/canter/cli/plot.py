"""`canter plot`."""

from pathlib import Path
from typing import Annotated

import typer

from canter.cli.output import say
from canter.experiment.folder import open_run


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or the model.zip in each.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture: .png, .svg, .pdf or .jpg.")] = Path(
        "learning-curves.png"
    ),
) -> None:
    """Draw the learning curves of runs on one picture."""
    opened = [open_run(run) for run in runs]

    from canter.experiment.curves import save_curves

    save_curves(opened, out.expanduser())
    say(f"The picture is in {out}")
