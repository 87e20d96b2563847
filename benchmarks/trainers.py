"""How long a trainer takes beside `model.learn`, for the same steps: python benchmarks/trainers.py [repeats]"""

import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

from canter import A2C, DQN, PPO, SAC
from canter.experiment.trainers import trainer_class_for
from canter.log import TrainerLogger

EPOCHS = 4
ROWS = {
    "PPO, CartPole": (lambda: PPO("MlpPolicy", "CartPole-v1", seed=0), 16_384),
    "A2C, CartPole": (lambda: A2C("MlpPolicy", "CartPole-v1", seed=0), 16_000),
    "DQN, CartPole": (lambda: DQN("MlpPolicy", "CartPole-v1", seed=0), 24_000),
    "SAC 64x64, Pendulum": (lambda: SAC("MlpPolicy", "Pendulum-v1", seed=0, policy_kwargs={"net_arch": [64, 64]}), 600),
}


def by_trainer(model: Any, steps: int, **options: Any) -> None:
    kind = trainer_class_for(model)
    kind(model, EPOCHS, step_per_epoch=steps // EPOCHS, verbose=False, show_progress=False, **options).run()


def with_logger(model: Any, steps: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        by_trainer(model, steps, logger=(logger := TrainerLogger(folder)))
        logger.finalize()


WAYS = {
    "learn": lambda model, steps: model.learn(steps),
    "trainer": by_trainer,
    "with a logger": with_logger,
    "with train_fn": lambda model, steps: by_trainer(model, steps, train_fn=lambda epoch, step: None),
}


def seconds(make: Callable[[], Any], steps: int, way: Callable[[Any, int], Any]) -> float:
    """After a run that has recorded the model's programs."""
    way(model := make(), steps // 2)
    start = time.perf_counter()
    way(model, steps)
    return time.perf_counter() - start


if __name__ == "__main__":
    repeats = int(sys.argv[1]) if sys.argv[1:] else 3
    for name, (make, steps) in ROWS.items():
        rounds = [[seconds(make, steps, way) for way in WAYS.values()] for _ in range(repeats)]
        plain, *others = map(min, zip(*rounds))
        ratios = ", ".join(f"{way} {taken / plain:.2f}x" for way, taken in zip(list(WAYS)[1:], others))
        print(f"{name}: learn {steps / plain:,.0f} steps/s; time of {ratios}", flush=True)
