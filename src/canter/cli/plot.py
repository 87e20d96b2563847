"""`canter plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli.output import complain, say
from canter.experiment.errors import described
from canter.experiment.folder import open_run
from canter.experiment.seed_folder import seeds_in


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, or folders of several seeds.")],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The picture: .png, .svg, .pdf or .jpg.")] = Path(
        "learning-curves.png"
    ),
    key: Annotated[
        str | None, typer.Option("--key", metavar="KEY", help="What to draw from the logs, such as eval/mean_reward.")
    ] = None,
    statistic: Annotated[str, typer.Option(metavar="NAME", help="Over seeds: mean or iqm.")] = "mean",
    interval: Annotated[str, typer.Option(metavar="NAME", help="Over seeds: t or bootstrap.")] = "t",
) -> None:
    """Draw the learning curves of runs on one picture. A folder of seeds is one curve, with a 95% interval."""
    opened = [(path, seeds_in(path) or open_run(path)) for path in map(Path.expanduser, runs)]

    from canter.experiment.curves import Group, save_curves

    drawn = [Group(path, found) if isinstance(found, list) else found for path, found in opened]
    save_curves(drawn, out.expanduser(), key, statistic.lower(), interval.lower())
    say(f"The picture is in {out}")


def draw_after_training(drawn: Sequence[Any], path: Path) -> None:
    from canter.experiment.curves import save_curves

    try:
        save_curves(drawn, path)
    except Exception as error:  # the models are saved, and that is what counts
        complain("note", f"No learning curve was drawn: {described(error)}")
    else:
        say(f"The learning curve is in {path}")
