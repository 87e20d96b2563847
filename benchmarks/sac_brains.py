"""Whether SAC learns each kind of action as a brain's trainer: python -m benchmarks.sac_brains [TASK ...] [--seeds N]

Every task pays 1 for success and nothing else, so a score is the share of the last 100 episodes that succeeded while
exploring. `--speed` times a gradient step and a decision with ML-Agents' default network instead.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from canter.academy.adapters.gymnasium import GymnasiumWorld
from canter.academy.learners.base import Segment
from canter.academy.learners.sac import SACLearner
from canter.academy.records import BrainSpec, ObservationSpec
from canter.academy.settings.schema import BehaviorSettings, MemorySettings, NetworkSettings, SACSettings
from canter.academy.training import learn


class Walk(gym.Env):
    """Get to the middle of a square in six steps. An axis is moved along by a number, or by one of three options.

    The option that would leave the square is masked, and taking it raises.
    """

    def __init__(self, continuous: int) -> None:
        self.continuous = continuous
        spec = BrainSpec((ObservationSpec((2,)),), continuous, (3,) * (2 - continuous))
        self.observation_space, self.action_space = spec.observation_space, spec.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.place, self.left = self.np_random.choice([-2, -1, 1, 2], 2).astype(np.float32), 6
        return self.place.copy(), self._info()

    def _info(self) -> dict[str, Any]:
        allowed = [(at > -2, True, at < 2) for at in self.place[self.continuous :]]
        return {"action_mask": np.ravel(allowed)} if allowed else {}

    def step(self, action: Any) -> Any:
        move = np.hstack(action) - (np.arange(2) >= self.continuous)
        if np.abs(self.place + move)[self.continuous :].max(initial=0) > 2:
            raise ValueError(f"{action} is masked at {self.place}.")
        self.place, self.left = (self.place + move).clip(-2, 2).astype(np.float32), self.left - 1
        arrived = bool(np.abs(self.place).max() < 0.5)
        return self.place.copy(), float(arrived), arrived, not (arrived or self.left), self._info()


class Recall(gym.Env):
    """A sign is shown once, and has to be given back `delay` steps later. Without memory, half are right."""

    observation_space = spaces.Box(-1, 1, (2,), np.float32)

    def __init__(self, delay: int, continuous: bool = False) -> None:
        self.delay, self.action_space = delay, spaces.Box(-1, 1, (1,)) if continuous else spaces.MultiDiscrete([2])

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.sign, self.left = self.np_random.choice([-1, 1]), self.delay
        return np.array([self.sign, 0], np.float32), {}

    def step(self, action: Any) -> Any:
        over, self.left = self.left == 0, self.left - 1
        right = over and (action[0] > 0) == (self.sign > 0)
        return np.array([0, self.left == 0], np.float32), float(right), over, False, {}


class Task(NamedTuple):
    env: Callable[[], gym.Env]
    steps: int
    memory: dict[str, int] | None = None
    time_horizon: int = 64


TASKS = {
    "continuous": Task(partial(Walk, 2), 6_000),
    "branches": Task(partial(Walk, 0), 6_000),
    "hybrid": Task(partial(Walk, 1), 6_000),
    "memory": Task(partial(Recall, 8), 8_000, {"sequence_length": 16, "memory_size": 32}),
    "memory-continuous": Task(partial(Recall, 8, True), 8_000, {"sequence_length": 16, "memory_size": 32}),
    "memory-cut": Task(partial(Recall, 8), 8_000, {"sequence_length": 16, "memory_size": 32}, time_horizon=6),
    "no-memory": Task(partial(Recall, 8), 8_000),
}


def score(task: Task, seed: int, folder: str, hidden_units: int = 64, **hyperparameters: Any) -> float:
    """Trains eight agents that share a brain."""
    behavior = {
        "trainer_type": "sac",
        "hyperparameters": {"learning_rate": 1e-3, "init_entcoef": 0.05, "steps_per_update": 4} | hyperparameters,
        "network_settings": {"hidden_units": hidden_units, "normalize": True, "memory": task.memory},
        "reward_signals": {"extrinsic": {"gamma": 0.9}},
        "max_steps": task.steps,
        "time_horizon": task.time_horizon,
    }
    with GymnasiumWorld(task.env, 8, brain="Brain") as world:
        result = learn({"behaviors": {"Brain": behavior}}, world, verbose=0, seed=seed, results_dir=folder, force=True)
    return result.brains["Brain"].mean_reward


def speed(continuous: int, branches: tuple[int, ...], memory: MemorySettings | None) -> tuple[float, float]:
    """Seconds for a gradient step, ten at a time, and for a decision of 12 agents."""
    spec = BrainSpec((ObservationSpec((8,)),), continuous, branches)
    settings = BehaviorSettings("sac", SACSettings(), NetworkSettings(normalize=True, memory=memory))
    learner = SACLearner(spec, settings, lambda *_: None, seed=0, device="cpu")
    seen = np.random.default_rng(0).normal(size=(12, 8)).astype(np.float32)
    masks = np.ones((11, sum(branches)), bool) if branches else None
    choice = learner.decide((seen[:10],), None, None)
    segment = Segment(0, (seen[:11],), masks, choice.notes, choice.memory, seen[:10, 0], True, True, True)

    def update() -> None:
        learner.take(segment)
        learner.update(0.0)

    def timed(work: Callable[[], Any], count: int) -> float:
        for _ in range(20):
            work()
        start = time.perf_counter()
        for _ in range(count):
            work()
        return (time.perf_counter() - start) / count

    return timed(update, 50) / 10, timed(lambda: learner.decide((seen,), None, None), 2000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=", ".join(TASKS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--speed", action="store_true")
    arguments = parser.parse_args()
    if arguments.speed:
        kinds = {"continuous": (2, (), None), "hybrid": (2, (3, 3), None), "memory": (2, (3, 3), MemorySettings())}
        for name, kind in kinds.items():
            update, decision = speed(*kind)
            print(f"{name:12} {update * 1e3:.2f} ms a gradient step, {decision * 1e6:.0f} us a decision", flush=True)
        return
    for name in arguments.tasks or TASKS:
        with tempfile.TemporaryDirectory() as folder:
            scores = [score(TASKS[name], seed, folder) for seed in range(arguments.seeds)]
        print(f"{name:18} {TASKS[name].steps:7,} steps  " + "  ".join(f"{each:.2f}" for each in scores), flush=True)


if __name__ == "__main__":
    main()
