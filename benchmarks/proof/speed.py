"""The tables and the plot of speed, time to the first update and peak memory."""

import math
from collections.abc import Callable
from pathlib import Path

from benchmarks.proof.libraries import LIBRARIES
from benchmarks.proof.page import rewrite, table
from benchmarks.proof.results import Cell, Results
from benchmarks.workloads import WORKLOADS

Row = dict[str, Cell | None]
"""By library. One that cannot do the workload has no key, and one that has not been measured has None."""

CACHED = ("ppo", "ppo-halfcheetah", "ppo-tensor", "sac", "atari-dqn")
"""The workloads on which a library that compiles starts a second time, on a warm cache."""

CAPTIONS = {
    "ppo": "PPO, CartPole",
    "ppo-8-envs": "PPO, 8 CartPoles",
    "ppo-halfcheetah": "PPO, HalfCheetah",
    "ppo-customised": "PPO, own network and callback",
    "ppo-tensor": "PPO, tensor CartPole*",
    "ppo-tensor-256": "PPO, 256 tensor CartPoles*",
    "a2c": "A2C, CartPole",
    "maskable-ppo": "MaskablePPO, CartPole",
    "recurrent-ppo": "RecurrentPPO, CartPole",
    "trpo": "TRPO, CartPole",
    "ars": "ARS, Pendulum",
    "dqn": "DQN, CartPole",
    "sac": "SAC, Pendulum",
    "sac-small": "SAC (64x64), Pendulum",
    "td3": "TD3, HalfCheetah",
    "tqc": "TQC, Pendulum",
    "crossq": "CrossQ, Pendulum",
    "atari-ppo": "PPO, Pong",
    "atari-dqn": "DQN, Pong",
}


def stored_rows(results: Results) -> dict[str, Row]:
    """Those that have canter's figure and SB3's."""
    rows = {
        name: {library: results.cell(library, workload) for library in LIBRARIES if name in LIBRARIES[library].rows}
        for name, workload in WORKLOADS.items()
    }
    return {name: row for name, row in rows.items() if row["canter"] and row["sb3"]}


def differences(cell: Cell, reference: Cell) -> list[str]:
    """How a library's own counters show other work than SB3's."""
    found = []
    if cell.parameters and cell.parameters != reference.parameters:
        found.append(f"trains {cell.parameters:,.0f} parameters against {reference.parameters or 0:,.0f}")
    if cell.updates_per_step is not None and not math.isclose(cell.updates_per_step, reference.updates_per_step or 0):
        found.append(
            f"takes {cell.updates_per_step:.3g} optimizer steps a step against {reference.updates_per_step or 0:.3g}"
        )
    return found


def equals(row: Row) -> dict[str, Cell]:
    """The libraries that were measured on the same work as SB3."""
    return {library: cell for library, cell in row.items() if cell and not differences(cell, row["sb3"])}


def figures(row: Row, show: Callable[[Cell], str]) -> list[str]:
    def figure(library: str) -> str:
        if library not in row:
            return "-"
        return show(row[library]) + ("" if library in equals(row) else "†") if row[library] else "missing"

    return [figure(library) for library in LIBRARIES]


def speed_table(rows: dict[str, Row]) -> str:
    lines, notes = [], []
    for name, row in rows.items():
        best = max(cell.speed for library, cell in equals(row).items() if library != "canter")
        gains = [f"{row['canter'].speed / speed:.1f}x" for speed in (row["sb3"].speed, best)]
        lines.append([f"`{name}`", *figures(row, lambda cell: f"{cell.speed:,.0f}"), *gains])
        for library, cell in row.items():
            if cell and (found := differences(cell, row["sb3"])):
                notes.append(f"On `{name}`, {LIBRARIES[library].title} {' and '.join(found)}.")
    head = ["Steps a second", *(library.title for library in LIBRARIES.values()), "Over SB3", "Over the best peer"]
    return (
        table(head, lines)
        + ("\n\n† Not SB3's work, so left out of the ratios and the plot. " if notes else "")
        + " ".join(notes)
    )


def cost_table(rows: dict[str, Row], title: str, show: Callable[[Cell], str]) -> str:
    head = [title, *(library.title for library in LIBRARIES.values())]
    return table(head, ([f"`{name}`", *figures(row, show)] for name, row in rows.items()))


def start_up(cell: Cell) -> str:
    return f"{cell.first:.1f}" + ("" if cell.first_cached is None else f" ({cell.first_cached:.1f})")


def plot(rows: dict[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    gains = {
        name: {library: cell.speed / row["sb3"].speed for library, cell in equals(row).items()}
        for name, row in rows.items()
    }
    names = sorted((name for name in gains if "canter" in gains[name]), key=lambda name: gains[name]["canter"])
    every = [gain for name in names for gain in gains[name].values()]
    figure = Figure(figsize=(8.4, 1.5 + 0.26 * len(names)), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set_xscale("log")
    for (library, about), marker in zip(LIBRARIES.items(), "o|s^vD"):
        points = [(gains[name][library], y) for y, name in enumerate(names) if library in gains[name]]
        if library == "sb3":
            axes.axvline(1, color=about.colour, linewidth=1.2, label=about.title, zorder=2)
        elif points:
            size = 60 if library == "canter" else 26
            axes.scatter(*zip(*points), size, about.colour, marker=marker, label=about.title, zorder=3, linewidths=0)
    ours = LIBRARIES["canter"].colour
    for y, name in enumerate(names):
        gain = gains[name]["canter"]
        axes.hlines(y, 1, gain, color=ours, alpha=0.3, linewidth=2, zorder=1)
        label = f"{gain:.0f}x" if gain >= 10 else f"{gain:.1f}x"
        place = max(gains[name].values()) if max(gains[name].values()) < 2 * gain else gain
        axes.annotate(label, (place, y), (7, 0), textcoords="offset points", va="center", color=ours, weight="bold")
    low, high = min(every) / 1.3, max(every) * 2.1
    ticks = [tick for power in (0.01, 0.1, 1, 10, 100) for tick in (power, 2 * power, 5 * power) if low < tick < high]
    axes.set_xticks(ticks, [f"{tick:g}x" for tick in ticks])
    axes.set_yticks(range(len(names)), [CAPTIONS[name] for name in names])
    axes.set(xlim=(low, high), ylim=(-0.7, len(names) - 0.3))
    axes.minorticks_off()
    axes.tick_params(length=0)
    axes.grid(color="0.92")
    axes.set_axisbelow(True)
    axes.spines[:].set_visible(False)
    axes.legend(loc="lower right", framealpha=1, edgecolor="0.85")
    figure.suptitle("Training speed on a CPU, with the same networks and updates", weight="bold")
    note = "\n* The other libraries step Gymnasium's CartPole." if any("*" in CAPTIONS[name] for name in names) else ""
    axes.set_xlabel(f"Steps a second as a multiple of Stable-Baselines3's (log scale){note}")
    figure.savefig(path)


def write(results: Results, page: Path) -> None:
    rows = stored_rows(results)
    if not rows:
        return
    rounds = min(cell.rounds for row in rows.values() for cell in row.values() if cell)
    most = max(cell.rounds for row in rows.values() for cell in row.values() if cell)
    each = "one run" if most == 1 else f"the median of {rounds if rounds == most else f'{rounds} to {most}'} runs"
    plot(rows, page.parent / "speed.png")
    picture = "![Each library's speed as a multiple of SB3's](speed.png)"
    rewrite(
        page, "speed", f"{picture}\n\n{speed_table(rows)}\n\nEach figure is {each}. {results.setup(list(LIBRARIES))}"
    )
    rewrite(page, "start", cost_table(rows, "Seconds (with a warm cache)", start_up))
    rewrite(page, "memory", cost_table(rows, "MB", lambda cell: f"{cell.megabytes:,.0f}"))
