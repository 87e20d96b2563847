"""Trains the examples and a PettingZoo game, from the repository's root: python -m benchmarks.academy [TASK...]

Each is a process of the real `canter learn`, timed from its launch. `resume` kills the wall jump after its first lesson
and resumes it. The exit status is 1 if any misses its score.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from canter.academy import random_actions
from canter.academy.inference import load_decider
from canter.academy.opening import open_world
from canter.academy.settings import load_settings

CONFIGS = Path(__file__).parents[1] / "examples" / "academy"
GAME = "classic/tictactoe-v3"


def example(name: str, cls: str) -> list[str]:
    return [str(CONFIGS / f"{name}.yaml"), f"--env=canter.academy.examples.{name}:{cls}"]


def log_of(run: Path, brain: str, key: str) -> list[float]:
    with (run / brain / "progress.csv").open() as file:
        return [float(row[key]) for row in csv.DictReader(file) if row[key]]


def last_reward(run: Path, brain: str) -> float:
    return log_of(run, brain, "rollout/ep_rew_mean")[-1]


def against_chance(run: Path, brain: str, games: int = 1000) -> float:
    """Wins less losses, for each game, of the ONNX file against a random player. Each begins half of the games."""
    rng, results = np.random.default_rng(0), []
    with open_world(load_settings(None, env=GAME)) as world:
        spec, record = world.specs[brain], world.reset(seed=0)[brain]
        decider = load_decider(run / f"{brain}.onnx", spec, deterministic=True)
        while len(results) < games:
            ours, asking = len(results) % 2, record.decisions
            actions = random_actions(spec, asking, rng)
            if asking.ids[0] == ours:
                actions = decider.decide(asking.observations, asking.masks, None)[0]
            record = world.step({brain: actions})[brain]
            results += record.endings.rewards[record.endings.ids == ours].tolist()
    return float(np.mean(results))


class Task(NamedTuple):
    arguments: list[str]
    goals: dict[str, float]
    score: Callable[[Path, str], float] = last_reward


WALLS = [*example("wall_jump", "WallJump"), f"--curriculum={CONFIGS / 'wall_jump_curriculum'}"]
WALL_GOALS = {"SmallWall": 0.75, "BigWall": 0.75}
TASKS = {
    "balls": Task(example("ball_balancer", "BallBalancer"), {"Ball": 90}),
    "grid": Task(example("grid_world", "GridWorld"), {"Grid": 0.85}),
    "walls": Task(WALLS, WALL_GOALS),
    "tictactoe": Task(
        [str(CONFIGS / "tictactoe.yaml"), f"--env={GAME}", "--num-envs=16"], {"player": 0.8}, against_chance
    ),
    "resume": Task(WALLS, WALL_GOALS),
}


def lesson_in(run: Path) -> int:
    path = run / "run_logs" / "training_status.json"
    return json.loads(path.read_text())["BigWall"]["lesson_num"] if path.exists() else 0


def kill_and_resume(command: list[str], run: Path) -> list[str]:
    """What went wrong."""
    with subprocess.Popen(command, cwd=run.parents[1], stdout=subprocess.DEVNULL) as process:
        while not lesson_in(run) and process.poll() is None:
            time.sleep(0.05)
        time.sleep(0.5)
        process.kill()
    lesson = lesson_in(run)
    said = subprocess.run([*command, "--resume"], cwd=run.parents[1], check=True, capture_output=True, text=True).stdout
    first = next(line for line in said.splitlines() if "BigWall is in lesson" in line)
    steps = log_of(run, "BigWall", "time/total_timesteps")
    faults = [] if process.returncode and f"lesson {lesson}" in first else [f"killed in lesson {lesson}, then: {first}"]
    return faults + ([] if steps == sorted(set(steps)) else ["the log has doubled rows"])


def cpu_seconds() -> float:
    return os.times().children_user + os.times().children_system


def measure(name: str, seed: int, folder: Path) -> bool:
    task, run = TASKS[name], folder / "results" / f"{name}-{seed}"
    command = [sys.executable, "-m", "canter", "learn", *task.arguments, f"--run-id={run.name}", f"--seed={seed}"]
    began, used, faults = time.perf_counter(), cpu_seconds(), []
    if name == "resume":
        faults = kill_and_resume(command, run)
    else:
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
    seconds, scores = time.perf_counter() - began, {brain: task.score(run, brain) for brain in task.goals}
    faults += [f"{brain} is below {goal}" for brain, goal in task.goals.items() if not scores[brain] >= goal]
    if task.arguments is WALLS:
        last = len(json.loads((CONFIGS / "wall_jump_curriculum" / "BigWall.json").read_text())["thresholds"])
        faults += [f"BigWall ended in lesson {lesson_in(run)} of {last}"] if lesson_in(run) < last else []
    shown = ", ".join(f"{brain} {score:.3g}" for brain, score in scores.items())
    print(
        f"| {name} | {seed} | {seconds:.0f} | {cpu_seconds() - used:.0f} | {shown} | {'; '.join(faults) or 'ok'} |",
        flush=True,
    )
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(TASKS)}; all by default")
    parser.add_argument("--seeds", type=int, default=1)
    args = parser.parse_args()
    print("| Task | Seed | Seconds | CPU seconds | Score | |\n|---|--:|--:|--:|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        passed = [measure(name, seed, Path(folder)) for name in args.tasks or TASKS for seed in range(args.seeds)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
