"""`canter plot`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from canter.cli.output import complain, say
from canter.experiment.errors import RunError, described
from canter.experiment.folder import open_run
from canter.experiment.seed_folder import seeds_in

_STATUS = Path("run_logs", "training_status.json")


def plot(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders, of seeds or of brains too.")],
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
    paths = [path.expanduser() for path in runs]
    opened = [(path, _brains_in(path) or seeds_in(path) or open_run(path)) for path in paths]

    from canter.experiment.curves import Group, Log, save_curves

    drawn: list[Any] = []
    for path, found in opened:
        if isinstance(found, set):
            drawn += map(Log, sorted(found))
        else:
            drawn.append(Group(path, found) if isinstance(found, list) else found)
    save_curves(drawn, out.expanduser(), key, statistic.lower(), interval.lower())
    say(f"The picture is in {out}")


def _brains_in(path: Path) -> set[Path]:
    """The folders of the brains that have logged, if `path` is a run of `canter learn` or one brain of it."""
    if (path.resolve().parent / _STATUS).is_file() and (path / "progress.csv").is_file():
        return {path}
    if not (path / _STATUS).is_file():
        return set()
    logged = {log.parent for log in path.glob("*/progress.csv") if log.stat().st_size}
    if not logged:
        raise RunError(f"No brain of {path} has a summary in a progress.csv yet, so there is nothing to plot.")
    return logged


def draw_after_training(drawn: Sequence[Any], path: Path) -> None:
    from canter.experiment.curves import save_curves

    try:
        save_curves(drawn, path)
    except Exception as error:  # the models are saved, and that is what counts
        complain("note", f"No learning curve was drawn: {described(error)}")
    else:
        say(f"The learning curve is in {path}")
