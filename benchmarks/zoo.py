"""Learning with the RL Zoo's settings, beside its published scores: python -m benchmarks.zoo [TASK ...]

canter trains through `canter train`, and Stable-Baselines3 through the Zoo's own script, which needs rl-zoo3 and
huggingface-sb3. Only what is missing under `--folder` is trained. `python -m benchmarks.proof learning` puts the
result in the manual.
"""

import argparse
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import warnings
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter

from benchmarks.proof.libraries import LIBRARIES
from canter.experiment import compare
from canter.experiment.aggregate import Band, Estimate
from canter.experiment.comparing.results import Comparison
from canter.experiment.curves import drawing
from canter.experiment.folder import open_run
from canter.experiment.playing import open_player
from canter.experiment.saved import find_saved

COLOURS = {LIBRARIES[name].title: LIBRARIES[name].colour for name in ("canter", "sb3")}
TEST_SEED = 1_000_000


class Task(NamedTuple):
    algorithm: str
    env: str
    published: float | None
    """The one run in the Zoo's benchmark.md, which for Box2D and MuJoCo is on an older version."""
    beside_sb3: bool = False
    episodes: int = 100
    n_seeds: int = 5
    steps: int | None = None
    """In place of the Zoo's."""
    deterministic: bool = True
    is_tuned: bool = True
    """Otherwise it has the constructor's defaults, and normalised observations and rewards."""

    @property
    def name(self) -> str:
        return f"{self.algorithm}-{self.env}{'' if self.is_tuned else '-untuned'}"

    @property
    def title(self) -> str:
        return f"{self.algorithm.upper()}, {self.env}{'' if self.is_tuned else ', untuned'}"

    @property
    def seeds(self) -> range:
        return range(0, 1000 * self.n_seeds, 1000)


TASKS = [
    Task("ppo", "CartPole-v1", 500, beside_sb3=True),
    Task("ppo", "Acrobot-v1", -73.5),
    Task("ppo", "Pendulum-v1", -172, beside_sb3=True),
    Task("ppo", "LunarLander-v3", 242, episodes=50),
    Task("ppo", "HalfCheetah-v5", 5819, episodes=20),
    Task("ppo", "Hopper-v5", 2410, episodes=20),
    Task("ppo", "Hopper-v5", 2410, episodes=20, n_seeds=3, steps=1_000_000, is_tuned=False),
    Task("dqn", "MountainCar-v0", -101),
    Task("sac", "Pendulum-v1", -157),
    Task("sac", "MountainCarContinuous-v0", 94.7),
    Task("ppo", "PongNoFrameskip-v4", None, episodes=10, n_seeds=1, steps=1_000_000, deterministic=False),
]


def train_canter(task: Task, out: Path, workers: int) -> list[Path]:
    """The run of each seed."""
    runs = [out / f"seed_{seed}" for seed in task.seeds]
    if not all(run.is_dir() and open_run(run).is_finished for run in runs):
        command = [sys.executable, "-m", "canter", "train", task.algorithm, task.env, "--out", out, "--seed", 0]
        command += ["--seeds", task.n_seeds, "--eval-every", 0, "--workers", workers]
        command += ["--steps", task.steps] if task.steps else []
        command += [] if task.is_tuned else ["--no-tuned", "--set", "normalize=true"]
        subprocess.run(list(map(str, command)), check=True)
    return runs


def train_sb3(task: Task, out: Path, workers: int) -> list[Path]:
    """The last model of each seed."""

    def train(seed: int) -> Path:
        folder = out / f"seed_{seed}"
        model = folder / task.algorithm / f"{task.env}_1" / f"{task.env}.zip"
        if not model.exists():
            shutil.rmtree(folder, ignore_errors=True)  # the Zoo cannot go on with a run
            command = [sys.executable, "-m", "rl_zoo3.train", "--algo", task.algorithm, "--env", task.env, "-f", folder]
            command += ["--seed", seed, "--eval-freq", -1, "--num-threads", 1, "--device", "cpu", "--verbose", 0]
            subprocess.run(list(map(str, command)), stdout=subprocess.DEVNULL, check=True)
        return model

    with ThreadPoolExecutor(workers) as pool:
        return list(pool.map(train, task.seeds))


def tested(task: Task, agents: list[Path], kept: Path) -> list[float]:
    """Each agent's mean return on the same new episodes."""

    def score(agent: Path) -> float:
        saved = find_saved(str(agent), None if agent.is_dir() else task.env)
        with open_player(saved, TEST_SEED) as player:
            return float(np.mean(player.play(task.episodes, task.deterministic).returns))

    scores = json.loads(kept.read_text()) if kept.exists() else []
    if len(scores) < len(agents):
        scores += [score(agent) for agent in agents[len(scores) :]]
        kept.parent.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(scores))
    return scores[: len(agents)]


class Result(NamedTuple):
    test: Comparison
    training: Comparison


def measure(task: Task, folder: Path, workers: int) -> Result:
    has_zoo = all(map(importlib.util.find_spec, ["rl_zoo3", "huggingface_sb3"]))
    if task.beside_sb3 and not has_zoo:
        print(f"{task.title}: Stable-Baselines3 is left out, for want of rl-zoo3 or huggingface-sb3.", file=sys.stderr)
    trainers = {"canter": train_canter} | ({"SB3": train_sb3} if task.beside_sb3 and has_zoo else {})
    runs = {library: folder / library.lower() / task.name for library in trainers}
    scores = {}
    for library, train in trainers.items():
        kept = folder / "scores" / f"{library}-{task.name}.json"
        scores[library] = {task.env: tested(task, train(task, runs[library], workers), kept)}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of few runs, which concerns the bootstrap; the table has Student's intervals
        return Result(compare(scores), compare(runs))


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"


def with_interval(mean: Estimate | None) -> str:
    if mean is None:
        return ""
    return number(mean.value) + (f" ± {number(mean.high - mean.value)}" if mean.high > mean.value else "")


def table(results: Mapping[Task, Result]) -> str:
    rows = ["| Task | canter | Each seed | Zoo | SB3 | Verdict |", "|---|--:|---|--:|--:|---|"]
    for task, result in results.items():
        (found,) = result.test.tasks.values()
        each = "; ".join(map(number, sorted(found.scores["canter"])))
        verdict = f"{found.verdict}, p = {found.tests.welch.p:.2f}" if found.tests else ""
        published = "" if task.published is None else number(task.published)
        ours, theirs = (with_interval(found.means.get(library)) for library in COLOURS)
        rows.append(f"| {task.title} | {ours} | {each} | {published} | {theirs} | {verdict} |")
    return "\n".join(rows)


def draw(axes: Axes, task: Task, bands: Mapping[str, Band]) -> None:
    for library, band in bands.items():
        axes.plot(band.steps, band.curves.T, color=COLOURS[library], alpha=0.25, linewidth=0.6)
        axes.plot(band.steps, band.value, color=COLOURS[library], label=library, zorder=3)
    if task.published is not None:
        axes.axhline(task.published, color="0.3", linestyle=":", label="The Zoo's test score")
    axes.set_title(task.title, fontsize="medium")
    axes.set_xlim(left=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))


def plot(results: Mapping[Task, Result], path: Path) -> None:
    columns = 3
    rows = len(results) // columns + 1  # with room for the legend
    with drawing(path, (3.4 * columns, 2.4 * rows)) as figure:
        entries = {}
        for place, (task, result) in enumerate(results.items(), 1):
            (bands,) = result.training.curves.values()
            draw(axes := figure.add_subplot(rows, columns, place), task, bands)
            entries |= {label: line for line, label in zip(*axes.get_legend_handles_labels())}
        corner = figure.add_subplot(rows, columns, len(results) + 1)
        corner.legend(entries.values(), entries.keys(), loc="center", title="Training return, by step", frameon=False)
        corner.set_axis_off()


def section(folder: Path, docs: Path) -> str:
    """The manual's table. Its plot is written to `docs`."""
    results = {task: measure(task, folder, os.cpu_count() or 1) for task in TASKS}
    plot(results, docs / "learning.png")
    return f"{table(results)}\n\n![Each seed's training return, and their mean, on each task](learning.png)"


def main() -> None:
    tasks = {task.name: task for task in TASKS}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TASK", help=", ".join(tasks))
    parser.add_argument("--folder", type=Path, default=Path("runs/proof/learning"))
    parser.add_argument("--workers", type=int, default=os.cpu_count() or 1)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(tasks):
        parser.error(f"no such task: {', '.join(sorted(unknown))}")
    chosen = [tasks[name] for name in arguments.names or tasks]
    print(table({task: measure(task, arguments.folder, arguments.workers) for task in chosen}))


if __name__ == "__main__":
    main()
