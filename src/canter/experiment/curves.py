"""The learning curves of runs, as a picture."""

import os
from collections.abc import Sequence
from pathlib import Path

from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.errors import RunError, described, suggestion
from canter.experiment.folder import Run
from canter.log.monitor_files import LoadMonitorResultsError, load_results
from canter.log.optional import require
from canter.log.plots import X_TIMESTEPS, Curve, plot_curves, require_plotting, ts2xy
from canter.store.atomic import atomic_write

PICTURE_TYPES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}


def save_curves(runs: Sequence[Run], path: Path) -> None:
    """Draws the return of each run's training episodes against steps. The extension of `path` chooses the format."""
    if path.suffix.lower() not in PICTURE_TYPES:
        raise RunError(f"{path} needs the extension of a picture. {suggestion(path.suffix, PICTURE_TYPES)}")
    require_plotting()
    curves = [_curve(run) for run in runs]
    pyplot = require("matplotlib.pyplot", "plot", purpose="plotting")
    with pyplot.rc_context(_STYLE):
        try:
            plot_curves(curves, X_TIMESTEPS, _title(runs), (8, 4.5), labels=_labels(runs) if len(runs) > 1 else None)
            figure = pyplot.gcf()
            figure.gca().xaxis.set_major_formatter("{x:,.0f}")
            figure.gca().set_ylabel("Return of each episode (dots) and running mean")
            figure.tight_layout()
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
        except OSError as error:
            raise RunError(f"Cannot write {path} ({described(error)}).") from error
        finally:
            pyplot.close(_title(runs))


def _curve(run: Run) -> Curve:
    try:
        episodes = load_results(run.logs)
    except LoadMonitorResultsError as error:
        raise RunError(str(error)) from error
    if not len(episodes):
        raise RunError(f"{run.folder} has not finished an episode, so there is nothing to plot.")
    return ts2xy(episodes, X_TIMESTEPS)


def _title(runs: Sequence[Run]) -> str:
    algorithms = dict.fromkeys(ALGORITHMS.get(run.settings.algorithm, run.settings.algorithm) for run in runs)
    envs = dict.fromkeys(run.settings.env for run in runs)
    return f"{', '.join(algorithms)} on {', '.join(envs) if len(envs) <= 3 else f'{len(envs)} environments'}"


def _labels(runs: Sequence[Run]) -> list[str]:
    """As much of the end of each folder's path as it takes to tell them apart."""
    paths = [Path(os.path.abspath(run.folder)).parts for run in runs]
    depth = next(n for n in range(1, max(map(len, paths)) + 1) if len({p[-n:] for p in paths}) == len(set(paths)))
    return [str(Path(*parts[-depth:])) for parts in paths]
