import importlib
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
from stable_baselines3.common import results_plotter as peer

from canter.common import results_plotter as plotter


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def run_folder(folder, episodes):
    """Episode n, from 0, lasts 10 steps and returns n."""
    folder.mkdir()
    rows = "".join(f"{n},10,{n + 1}\n" for n in range(episodes))
    (folder / "monitor.csv").write_text('#{"t_start": 0}\nr,l,t\n' + rows)
    return folder


@pytest.mark.parametrize("x_axis", peer.POSSIBLE_X_AXES)
def test_curves_and_windows_match_stable_baselines3(tmp_path, x_axis):
    table = plotter.load_results(run_folder(tmp_path / "run", 12))
    x, y = plotter.ts2xy(table, x_axis)
    np.testing.assert_allclose((x, y), peer.ts2xy(table, x_axis))
    np.testing.assert_allclose(plotter.window_func(x, y, 5, np.mean), peer.window_func(x, y, 5, np.mean))


def test_unknown_axis_lists_the_known_ones(tmp_path):
    with pytest.raises(NotImplementedError, match=r"Unsupported x_axis.*walltime_hrs"):
        plotter.ts2xy(plotter.load_results(run_folder(tmp_path / "run", 1)), "time")


def test_each_run_gets_its_episodes_a_running_mean_and_a_label(tmp_path):
    folders = [run_folder(tmp_path / name, count) for name, count in [("short", 8), ("long", 300), ("empty", 0)]]
    plotter.plot_results(folders, 1500, plotter.X_TIMESTEPS, "Toy")
    axes = plt.gca()
    short, long, _ = (line.get_xydata() for line in axes.lines)
    assert [len(dots.get_offsets()) for dots in axes.collections] == [8, 150, 0]
    assert short[[0, -1]].tolist() == [[20, 0.5], [80, 6.5]]
    assert long[[0, -1]].tolist() == [[1000, 49.5], [1500, 99.5]]
    assert [text.get_text() for text in axes.get_legend().get_texts()] == ["short", "long", "empty"]
    assert (axes.get_title(), axes.get_xlim()) == ("Toy", (0, 1500))


@pytest.mark.parametrize("package", ["pandas", "matplotlib"])
def test_import_without_the_plotting_packages_names_the_extra(monkeypatch, package):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"{package} is required for plotting.*\.\[plot\]"):
        importlib.reload(plotter)
