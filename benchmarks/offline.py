"""Whether TD3+BC beats the data that it learns from: python -m benchmarks.offline [--seeds 0 1 2 3 4]

Each seed records Pendulum episodes of mixed quality, from a scripted controller that acts at random in none, half or
all of its steps. The learners see no environment. The exit status is 1 if TD3+BC misses the dataset's mean return on
any seed. Cloning (`alpha=0`) and plain TD3 learn from the same data, for comparison.
"""

import argparse
import sys
import time
from typing import Any

import numpy as np

from canter import TD3, TD3BC
from canter.common.env_util import make_vec_env
from canter.common.evaluation import evaluate_policy
from canter.demonstrations import Demonstrations, as_demonstrations, record
from canter.experiment import OfflineTrainer

ENV = "Pendulum-v1"
RANDOM_SHARES = (0.0, 0.5, 1.0)
LEARNERS = {"TD3+BC": (TD3BC, {}), "cloning": (TD3BC, {"alpha": 0.0}), "TD3": (TD3, {})}


def swing_up(observation: np.ndarray) -> float:
    """Pumps energy in until the pole would just reach the top, and balances it there."""
    cos, sin, speed = observation
    if cos > 0.85:
        return -10 * np.arctan2(sin, cos) - 2 * speed
    return np.copysign(2.0, speed * (15 - 15 * cos - speed**2 / 2))


def mixed_dataset(seed: int, episodes_each: int, env: Any = ENV, expert: Any = swing_up) -> Demonstrations:
    generator, parts = np.random.default_rng(seed), []
    for number, share in enumerate(RANDOM_SHARES):

        def act(observation: np.ndarray, share: float = share) -> np.ndarray:
            torque = generator.uniform(-2, 2) if generator.random() < share else expert(observation)
            return np.clip([torque], -2, 2).astype(np.float32)

        parts.append(record(act, env, episodes_each, seed=10 * seed + number))
    return as_demonstrations(parts)


def trained(name: str, data: Demonstrations, seed: int, steps: int, **given: Any) -> Any:
    algorithm, own = LEARNERS[name]
    options: dict[str, Any] = {"learning_rate": 1e-3, "batch_size": 128, "gamma": 0.98, "tau": 0.03}
    options["policy_kwargs"] = {"net_arch": [64, 64]}
    model = algorithm.from_dataset("MlpPolicy", data, seed=seed, **options | own | given)
    OfflineTrainer(model, 1, step_per_epoch=steps, verbose=False, show_progress=False).run()
    return model


def score(model: Any, seed: int, episodes: int) -> float:
    return float(evaluate_policy(model, make_vec_env(ENV, 10, seed=1000 + 10 * seed), episodes)[0])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2, 3, 4])
    parser.add_argument("--steps", type=int, default=5000, help="gradient steps")
    arguments, misses = parser.parse_args(), 0
    for seed in arguments.seeds:
        data = mixed_dataset(seed, 20)
        scores = {name: score(trained(name, data, seed, arguments.steps), seed, 50) for name in LEARNERS}
        parts = ", ".join(f"{part.mean():.0f}" for part in np.split(data.returns, len(RANDOM_SHARES)))
        results = ", ".join(f"{name} {value:.0f}" for name, value in scores.items())
        print(f"seed {seed}: dataset {data.returns.mean():.0f} ({parts}), {results}", flush=True)
        misses += scores["TD3+BC"] <= data.returns.mean()
    print(f"{misses} misses, in {time.process_time():.0f} CPU-seconds")
    sys.exit(bool(misses))


if __name__ == "__main__":
    main()
