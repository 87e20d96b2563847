"""The learning curves of runs, as a picture."""

import contextlib
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.experiment.aggregate import RETURN_KEYS, Band, aggregate_curves, check_method
from canter.experiment.algorithms import ALGORITHMS
from canter.experiment.errors import RunError, described, suggestion
from canter.experiment.folder import Run
from canter.experiment.text import counted, distinct_tails
from canter.log.monitor_files import LoadMonitorResultsError, load_results
from canter.log.optional import require
from canter.log.plots import X_TIMESTEPS, Curve, plot_curves, require_plotting, ts2xy
from canter.log.reading import LogError, read_rows, series_in
from canter.store.atomic import atomic_write

PICTURE_TYPES = (".png", ".svg", ".pdf", ".jpg", ".jpeg")
_SIZE = (8, 4.5)
_STYLE = {
    "text.parse_math": False,  # a `$` in a name is a dollar sign
    "text.usetex": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.3,
}
_QUANTITIES = {"rollout/ep_rew_mean": "Training return", "eval/mean_reward": "Test return"}
_QUANTITIES |= {"test/returns_stat/mean": "Test return"}
_FEW_POINTS = 25


class Group(NamedTuple):
    """The seeds of one experiment, which are drawn as one curve."""

    folder: Path
    runs: list[Run]


class Log(NamedTuple):
    """A folder with a log and no settings, such as a brain's."""

    folder: Path


def save_curves(
    drawn: Sequence[Run | Group | Log], path: Path, key: str | None = None, statistic: str = "mean", interval: str = "t"
) -> None:
    """Draws each one's return, or else what it logged under `key`, against steps. `path`'s extension is the format."""
    if path.suffix.lower() not in PICTURE_TYPES:
        raise RunError(f"{path} needs the extension of a picture. {suggestion(path.suffix, PICTURE_TYPES)}")
    check_method(statistic, interval)
    require_plotting()
    groups = [Group(each.folder, [each]) if isinstance(each, Run) else each for each in drawn]
    runs = [run for group in groups if isinstance(group, Group) for run in group.runs]
    has_logs = any(isinstance(group, Log) for group in groups)
    title = ", ".join(dict.fromkeys(each.folder.resolve().parent.name for each in groups)) if has_logs else _title(runs)
    labels = distinct_tails(group.folder for group in groups)
    with drawing(path, _SIZE, title) as figure:
        if key is None and all(isinstance(each, Run) for each in drawn):
            curves = [_episodes(run) for run in runs]
            plot_curves(curves, X_TIMESTEPS, title, labels=labels if len(labels) > 1 else None)
            figure.gca().set_ylabel("Return of each episode (dots) and running mean")
        else:
            key, bands = _bands(groups, key, statistic, interval)
            _draw_bands(figure.gca(), bands, labels)
            spread = f", {'mean' if statistic == 'mean' else 'IQM'} of seeds with 95% {interval} interval"
            quantity = _QUANTITIES.get(key, key) + (spread if any(band.runs > 1 for band in bands) else "")
            figure.gca().set(title=title, xlabel=X_TIMESTEPS, ylabel=quantity)
        figure.gca().xaxis.set_major_formatter("{x:,.0f}")


@contextlib.contextmanager
def drawing(path: Path, size: tuple[float, float], name: str | None = None) -> Iterator[Any]:
    """A figure in canter's style, which is saved when the block ends."""
    pyplot = require("matplotlib.pyplot", "plot", purpose="plotting")
    with pyplot.rc_context(_STYLE), contextlib.ExitStack() as stack:
        stack.callback(pyplot.close, figure := pyplot.figure(name, figsize=size))
        try:
            yield figure
            figure.tight_layout()
            path.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(path) as file:
                figure.savefig(file, format=path.suffix[1:].lower(), dpi=130)
        except OSError as error:
            raise RunError(f"Cannot write {path} ({described(error)}).") from error


def _episodes(run: Run) -> Curve:
    try:
        episodes = load_results(run.logs)
    except LoadMonitorResultsError as error:
        raise RunError(str(error)) from error
    if not len(episodes):
        raise RunError(f"{run.folder} has not finished an episode, so there is nothing to plot.")
    return ts2xy(episodes, X_TIMESTEPS)


def _bands(groups: list[Group | Log], key: str | None, statistic: str, interval: str) -> tuple[str, list[Band]]:
    """All are of one key, which by default is the kind of return that the first run has."""
    keys, bands = RETURN_KEYS if key is None else (key,), []
    for group in groups:
        folders, curves = [group.folder] if isinstance(group, Log) else [run.folder for run in _comparable(group)], []
        for folder in folders:
            try:
                found, series = series_in(read_rows(folder, episodes="monitor/" in keys[0]), keys, folder)
            except LogError as error:
                raise RunError(str(error)) from error
            keys = (found,)
            curves.append(series)
        bands.append(aggregate_curves(curves, statistic, interval, names=list(map(str, folders))))
    return keys[0], bands


def _comparable(group: Group) -> list[Run]:
    """A band ends where its shortest run does, so one that failed early must not cut off those that are finished."""
    begun = [run for run in group.runs if run.progress_file.is_file() and run.progress_file.stat().st_size]
    runs = [run for run in group.runs if run.is_finished] or begun or group.runs
    if left_out := [run.folder.name for run in group.runs if run not in runs]:
        warnings.warn(f"Left out of {group.folder}, since they are not finished: {', '.join(left_out)}.", stacklevel=2)
    return runs


def _draw_bands(axes: Any, bands: list[Band], labels: list[str]) -> None:
    lines = []
    for band in bands:
        (line,) = axes.plot(
            band.steps, band.value, marker="o" if len(band.steps) <= _FEW_POINTS else "", ms=4, zorder=3
        )
        lines.append(line)
        if len(band.steps) == 1:
            axes.vlines(band.steps, band.low, band.high, color=line.get_color(), alpha=0.4, linewidth=4)
        axes.fill_between(band.steps, band.low, band.high, color=line.get_color(), alpha=0.2, linewidth=0)
        if len(bands) == 1:
            axes.plot(band.steps, band.curves.T, color=line.get_color(), alpha=0.3, linewidth=0.5)
    axes.set_xlim(0, 1.02 * max(1.0, *(np.max(band.steps) for band in bands)))
    axes.legend(
        lines, [f"{label} ({counted(band.runs, 'seed')})" for label, band in zip(labels, bands)], fontsize="small"
    )


def _title(runs: Sequence[Run]) -> str:
    algorithms = dict.fromkeys(ALGORITHMS.get(run.settings.algorithm, run.settings.algorithm) for run in runs)
    envs = dict.fromkeys(run.settings.env for run in runs)
    return f"{', '.join(algorithms)} on {', '.join(envs) if len(envs) <= 3 else f'{len(envs)} environments'}"
