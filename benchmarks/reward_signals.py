"""Learning from reward signals, from the repository's root: python -m benchmarks.reward_signals maze|gail

`maze`: curiosity and distillation each have to solve a maze that plain PPO does not solve in as many steps.
`gail`: with no reward from Pendulum, GAIL has to reach 90% of an expert's gain over random actions.
The exit status is 1 if any seed misses.
"""

import argparse
import math
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from canter import PPO
from canter.common.env_util import make_vec_env
from canter.demonstrations import Demonstrations, record
from canter.signals import GAIL, RND, Curiosity, Extrinsic

MAZE = (
    "S..#.......",
    ".#.#.###.#.",
    ".#...#...#.",
    ".#####.###.",
    "...#...#...",
    "##.#.###.##",
    "...#.#G#...",
    ".###.#.###.",
    ".....#.....",
)
MAZE_STEPS, GAIL_STEPS = 120_000, 90_000


class Maze(gym.Env):
    """The agent sees which cell it is in. The only reward is 10, at the goal."""

    action_space = gym.spaces.Discrete(4)

    def __init__(self, rows: Sequence[str] = MAZE, limit: int = 100) -> None:
        self.marks = {(y, x): mark for y, row in enumerate(rows) for x, mark in enumerate(row) if mark != "#"}
        self.numbers, self.limit = {cell: number for number, cell in enumerate(self.marks)}, limit
        self.observation_space = gym.spaces.Discrete(len(self.marks))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[int, dict]:
        super().reset(seed=seed)
        self.cell, self.steps = next(cell for cell, mark in self.marks.items() if mark == "S"), 0
        return self.numbers[self.cell], {}

    def step(self, action: int) -> tuple[int, float, bool, bool, dict]:
        down, right = ((-1, 0), (1, 0), (0, -1), (0, 1))[action]
        if (cell := (self.cell[0] + down, self.cell[1] + right)) in self.marks:
            self.cell = cell
        self.steps += 1
        is_there = self.marks[self.cell] == "G"
        return self.numbers[self.cell], 10.0 * is_there, is_there, self.steps >= self.limit and not is_there, {}


_SHARED = {"gamma": 0.95, "learning_rate": 3e-4}
EXPLORERS = {
    "plain": None,
    "curiosity": [
        Extrinsic(),
        Curiosity(strength=1.5, network_settings={"hidden_units": 32, "num_layers": 1}, **_SHARED),
    ],
    "rnd": [Extrinsic(), RND(strength=3, network_settings={"hidden_units": 64, "num_layers": 1}, **_SHARED)],
}


def explore(signals: Any, seed: int, steps: int = MAZE_STEPS, **maze: Any) -> PPO:
    options = {"n_steps": 80, "n_epochs": 4, "ent_coef": 0.2, "seed": seed, "reward_signals": signals}
    return PPO("MlpPolicy", make_vec_env(Maze, 8, env_kwargs=maze), **options).learn(steps)


def share_solved(model: PPO) -> float:
    """Of 100 episodes in which the policy samples its actions."""
    return float(np.mean(record(model, Maze(), 100, deterministic=False, seed=0).returns > 0))


def swing_up(observation: np.ndarray) -> np.ndarray:
    """Pendulum's expert: it pumps energy until the pole is near the top, and then holds it there."""
    cos, sin, speed = observation.tolist()
    if cos > 0.85:
        torque = -10 * math.atan2(sin, cos) - 2 * speed
    else:
        torque = math.copysign(1, speed) * (15 * (1 - cos) - speed**2 / 2)
    return np.array([min(max(torque, -2), 2)], np.float32)


def pendulum_return(actor: Any, episodes: int = 50) -> float:
    """Every actor meets the same starts, none of which the demonstrations have."""
    return float(record(actor, "Pendulum-v1", episodes, seed=10_000).returns.mean())


def random_torque(seed: int = 0) -> Callable[[np.ndarray], np.ndarray]:
    rng = np.random.default_rng(seed)
    return lambda _: rng.uniform(-2, 2, 1).astype(np.float32)


def imitate(demonstrations: Demonstrations, seed: int, steps: int = GAIL_STEPS) -> PPO:
    """Without `Extrinsic`, the model never reads the environment's reward."""
    gail = GAIL(demonstrations, use_actions=True, gradient_penalty=0, network_settings={"hidden_units": 64})
    options = {"n_steps": 256, "batch_size": 128, "learning_rate": "lin_1e-3", "gamma": 0.9}
    options |= {"use_sde": True, "sde_sample_freq": 4}
    return PPO("MlpPolicy", make_vec_env("Pendulum-v1", 8), seed=seed, reward_signals=[gail], **options).learn(steps)


def maze(seeds: Sequence[int]) -> bool:
    is_met = True
    for name, signals in EXPLORERS.items():
        shares = [share_solved(explore(signals, seed)) for seed in seeds]
        print(f"{name:10} reaches the goal in", *[f"{share:4.0%}" for share in shares], flush=True)
        is_met &= max(shares) <= 0.1 if signals is None else min(shares) >= 0.9
    return is_met


def gail(seeds: Sequence[int]) -> bool:
    expert, chance, gains = pendulum_return(swing_up), pendulum_return(random_torque()), []
    print(f"expert {expert:.0f}, random {chance:.0f}")
    for seed in seeds:
        score = pendulum_return(imitate(record(swing_up, "Pendulum-v1", 20, seed=seed), seed))
        gains.append((score - chance) / (expert - chance))
        print(f"seed {seed}: {score:.0f}, which is {gains[-1]:.1%} of the gain", flush=True)
    return min(gains) >= 0.9


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["maze", "gail"])
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    is_met = {"maze": maze, "gail": gail}[arguments.task](arguments.seeds)
    print(f"{'met' if is_met else 'MISSED'}, in {time.process_time():.0f} CPU-seconds")
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
