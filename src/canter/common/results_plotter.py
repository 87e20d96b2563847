"""Learning curves from monitor files."""

from canter.log.monitor_files import load_results
from canter.log.plots import (
    EPISODES_WINDOW,
    POSSIBLE_X_AXES,
    X_EPISODES,
    X_TIMESTEPS,
    X_WALLTIME,
    plot_curves,
    plot_results,
    require_plotting,
    rolling_window,
    ts2xy,
    window_func,
)

__all__ = [
    "EPISODES_WINDOW",
    "POSSIBLE_X_AXES",
    "X_EPISODES",
    "X_TIMESTEPS",
    "X_WALLTIME",
    "load_results",
    "plot_curves",
    "plot_results",
    "rolling_window",
    "ts2xy",
    "window_func",
]

require_plotting()  # programs guard this import with `except ImportError`
