"""How time and memory grow with ten times the environments, the width and the buffer."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from benchmarks.proof.libraries import LIBRARIES
from benchmarks.proof.page import rewrite, table
from benchmarks.proof.results import Cell, Results
from benchmarks.proof.speed import differences
from benchmarks.workloads import GREEDY, Workload

COMPARED = ["canter", "sb3"]


class Axis(NamedTuple):
    title: str
    sizes: tuple[int, ...]
    workload: Callable[[int], Workload]


AXES = {
    "envs": Axis(
        "Environments (PPO)",
        (4, 40, 400),
        lambda size: Workload("PPO", "CartPole-v1", size, {"n_steps": 64, "batch_size": 16 * size, "n_epochs": 4}),
    ),
    "width": Axis(
        "Width (SAC)",
        (10, 100, 1000),
        lambda size: Workload("SAC", "Pendulum-v1", options={"policy_kwargs": {"net_arch": [size, size]}}),
    ),
    "buffer": Axis(
        "Full buffer (DQN)",
        (100_000, 1_000_000, 10_000_000),
        lambda size: Workload("DQN", "CartPole-v1", 1, GREEDY | {"buffer_size": size}, "full buffer"),
    ),
}
WORKLOADS = {f"{name}-{size}": axis.workload(size) for name, axis in AXES.items() for size in axis.sizes}

Curves = dict[str, dict[int, list[Cell]]]
"""By axis and size, canter's cell and SB3's."""


def stored_curves(results: Results) -> Curves:
    curves: Curves = {}
    for name, axis in AXES.items():
        for size in axis.sizes:
            cells = [results.cell(library, axis.workload(size)) for library in COMPARED]
            if all(cells):
                if found := differences(*cells):
                    raise ValueError(f"On {name}-{size}, canter {' and '.join(found)} in SB3.")
                curves.setdefault(name, {})[size] = cells
    return curves


def scaling_table(curves: Curves) -> str:
    rows = [
        [
            f"{AXES[name].title}: {size:,}",
            *(f"{1e6 / cell.speed:,.1f}" for cell in cells),
            f"{cells[0].speed / cells[1].speed:.1f}x",
            *(f"{cell.megabytes:,.0f}" for cell in cells),
        ]
        for name, curve in curves.items()
        for size, cells in curve.items()
    ]
    return table(["Size", "µs a step", "SB3's", "Speed-up", "Peak MB", "SB3's"], rows)


def plot(curves: Curves, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter

    figure = Figure(figsize=(8.4, 4.8), dpi=130, layout="constrained")
    grid = figure.subplots(2, len(curves), sharex="col", squeeze=False)
    for (times, memory), (name, curve) in zip(grid.T, curves.items()):
        for library, cells in zip(COMPARED, zip(*curve.values())):
            style = {"color": LIBRARIES[library].colour, "label": LIBRARIES[library].title, "marker": "o"}
            times.loglog(list(curve), [1e6 / cell.speed for cell in cells], **style)
            memory.semilogx(list(curve), [cell.megabytes for cell in cells], **style)
        times.set_title(AXES[name].title)
        times.yaxis.set_major_locator(LogLocator(subs=(1, 3)))
        times.yaxis.set_major_formatter("{x:,.0f}")
        times.yaxis.set_minor_formatter(NullFormatter())
        memory.set_xticks(list(curve), [EngFormatter(sep="")(size) for size in curve])
        memory.set_ylim(
            0, 1.1 * max(cell.megabytes for each in curves.values() for cells in each.values() for cell in cells)
        )
        for axes in (times, memory):
            axes.minorticks_off()
            axes.grid(color="0.92")
            axes.spines[["top", "right"]].set_visible(False)
    grid[0, 0].set_ylabel("µs a step (log scale)")
    grid[1, 0].set_ylabel("Peak memory, MB")
    grid[1, 0].legend(loc="upper left")
    figure.savefig(path)


def write(results: Results, page: Path) -> None:
    if curves := stored_curves(results):
        plot(curves, page.parent / "scaling.png")
        picture = "![Time and memory against environments, width and buffer size](scaling.png)"
        rewrite(page, "scaling", f"{picture}\n\n{scaling_table(curves)}\n\n{results.setup(COMPARED)}")
