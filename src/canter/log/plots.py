"""Learning curves from monitor files."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from canter.log.monitor_files import load_results
from canter.log.optional import require, require_installed

if TYPE_CHECKING:
    import pandas

X_TIMESTEPS = "timesteps"
X_EPISODES = "episodes"
X_WALLTIME = "walltime_hrs"
POSSIBLE_X_AXES = [X_TIMESTEPS, X_EPISODES, X_WALLTIME]
EPISODES_WINDOW = 100

Curve = tuple[np.ndarray, np.ndarray]


def require_plotting() -> None:
    """Raise an `ImportError` unless the packages that plots need are installed."""
    for package in ("pandas", "matplotlib"):
        require_installed(package, "plot", purpose="plotting")


def rolling_window(array: np.ndarray, window: int) -> np.ndarray:
    """A view of every run of `window` values along the last axis: `[..., n]` to `[..., n - window + 1, window]`."""
    array = np.asarray(array)
    if window > array.shape[-1]:
        return np.empty((*array.shape[:-1], 0, window), array.dtype)
    return np.lib.stride_tricks.sliding_window_view(array, window, axis=-1)


def window_func(var_1: np.ndarray, var_2: np.ndarray, window: int, func: Callable[..., np.ndarray]) -> Curve:
    """Reduce each window of `var_2` with `func(..., axis=-1)`, and pair it with `var_1` at the window's end."""
    return var_1[window - 1 :], func(rolling_window(var_2, window), axis=-1)


def ts2xy(data_frame: pandas.DataFrame, x_axis: str) -> Curve:
    """Each episode's place on `x_axis` and its return, from the table that `load_results` gives."""
    returns = data_frame["r"].to_numpy(copy=True)
    if x_axis == X_TIMESTEPS:
        return data_frame["l"].to_numpy().cumsum(), returns
    if x_axis == X_EPISODES:
        return np.arange(len(returns)), returns
    if x_axis == X_WALLTIME:
        return data_frame["t"].to_numpy() / 3600, returns
    raise NotImplementedError(f"Unsupported x_axis={x_axis!r}; choose from {', '.join(POSSIBLE_X_AXES)}.")


def plot_curves(
    xy_list: Sequence[Curve],
    x_axis: str,
    title: str,
    figsize: tuple[float, float] = (8, 2),
    *,
    labels: Sequence[str] | None = None,
) -> None:
    """Draw each run on the pyplot figure named `title`: a dot for each episode, and a line for the running mean.

    The mean is over `EPISODES_WINDOW` episodes, or a quarter of a run that has fewer. `labels` adds a legend.
    """
    if labels is not None and len(labels) != len(xy_list):
        raise ValueError(f"Got {len(labels)} labels for {len(xy_list)} curves")
    plt = require("matplotlib.pyplot", "plot", purpose="plotting")
    figure = plt.figure(title) if plt.fignum_exists(title) else plt.figure(title, figsize=figsize)
    axes = figure.gca()
    lines = []
    for x, y in xy_list:
        window = EPISODES_WINDOW if len(x) >= EPISODES_WINDOW else max(1, len(x) // 4)
        lines += axes.plot(*window_func(x, y, window, np.mean), zorder=3)
        axes.scatter(x, y, s=3, color=lines[-1].get_color(), alpha=0.35, linewidths=0)
    axes.set(title=title, xlabel=x_axis, ylabel="Episode return")
    axes.set_xlim(0, axes.dataLim.xmax if axes.dataLim.xmax > 0 else 1)
    if labels is not None:
        axes.legend(lines, labels, fontsize="small")
    figure.tight_layout()


def plot_results(
    dirs: Sequence[str | os.PathLike[str]],
    num_timesteps: int | None,
    x_axis: str,
    task_name: str,
    figsize: tuple[float, float] = (8, 2),
) -> None:
    """Draw the learning curve of each folder of monitor files, up to `num_timesteps` steps if that is not `None`."""
    folders = [dirs] if isinstance(dirs, str | os.PathLike) else list(dirs)
    curves = []
    for folder in folders:
        episodes = load_results(folder)
        if num_timesteps is not None:
            episodes = episodes[episodes["l"].cumsum() <= num_timesteps]
        curves.append(ts2xy(episodes, x_axis))
    plot_curves(curves, x_axis, task_name, figsize, labels=_short_names(folders) if len(folders) > 1 else None)


def _short_names(folders: Sequence[str | os.PathLike[str]]) -> list[str]:
    """The folders' own names, or their whole paths where those would not tell them apart."""
    names = [os.path.basename(os.path.abspath(folder)) for folder in folders]
    return names if len(set(names)) == len(names) else [os.fspath(folder) for folder in folders]
