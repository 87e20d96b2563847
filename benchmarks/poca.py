"""MA-POCA and PPO in the dungeon, where one of three must fall for two to escape: python -m benchmarks.poca

Both train with examples/academy/dungeon.yaml. Each saved model then plays 500 new games, sampling its actions. A game
is solved if two escape. The exit status is 1 if MA-POCA solves less than 95% of them on any seed.
"""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import yaml

from canter import academy
from canter.academy.examples.dungeon import PRISONERS, Cell, Dungeon
from canter.academy.inference import load_decider

CONFIG = Path(__file__).parents[1] / "examples" / "academy" / "dungeon.yaml"
BRAIN, REQUIRED = "Prisoner", 0.95


class Trial(Dungeon):
    """Only each cell's first game counts, or short games would count for more."""

    def __init__(self, cells: int) -> None:
        super().__init__(cells)
        self.results: dict[Cell, tuple[int, int]] = {}

    def finish(self, cell: Cell) -> None:
        self.results.setdefault(cell, (cell.fallen, cell.escaped))
        super().finish(cell)


def train(trainer: str, seed: int, folder: str | Path, steps: int | None = None) -> Path:
    config = yaml.safe_load(CONFIG.read_text())
    config["behaviors"][BRAIN] |= {"trainer_type": trainer} | ({"max_steps": steps} if steps else {})
    result = academy.learn(config, Dungeon, verbose=0, seed=seed, run_id=f"{trainer}-{seed}", results_dir=str(folder))
    return result.brains[BRAIN].model_file


def play(model_file: Path, seed: int, games: int = 500) -> np.ndarray:
    """How many fell and how many escaped, `[game, 2]`."""
    with Trial(games) as world:
        decisions = world.reset(seed=seed)[BRAIN].decisions
        decider = load_decider(model_file, world.specs[BRAIN], seed=seed)
        while len(world.results) < games:
            decisions = world.step({BRAIN: decider.decide(decisions.observations)[0]})[BRAIN].decisions
        return np.array(list(world.results.values()))


def solved(games: np.ndarray) -> float:
    return float(np.mean(games[:, 1] == PRISONERS - 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    seeds, missed = parser.parse_args().seeds, False
    print("trainer  seed  solved  fallen  escaped  CPU seconds to train")
    with tempfile.TemporaryDirectory() as folder:
        for trainer in ("poca", "ppo"):
            for seed in seeds:
                began = time.process_time()
                model_file, seconds = train(trainer, seed, folder), time.process_time() - began
                games = play(model_file, seed + 1_000_000)
                fallen, escaped = games.mean(0)
                print(f"{trainer:7}{seed:6}{solved(games):8.1%}{fallen:8.2f}{escaped:9.2f}{seconds:8.1f}", flush=True)
                missed |= trainer == "poca" and solved(games) < REQUIRED
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
