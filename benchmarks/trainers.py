"""How long a trainer takes beside `model.learn`, for the same steps: python benchmarks/trainers.py [repeats]"""

import sys
import tempfile
import time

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


def by_trainer(model, steps, **options):
    kind = trainer_class_for(model)
    kind(model, EPOCHS, step_per_epoch=steps // EPOCHS, verbose=False, show_progress=False, **options).run()


def with_logger(model, steps):
    with tempfile.TemporaryDirectory() as folder:
        by_trainer(model, steps, logger=(logger := TrainerLogger(folder)))
        logger.finalize()


WAYS = {
    "learn": lambda model, steps: model.learn(steps),
    "trainer": by_trainer,
    "with a logger": with_logger,
    "with train_fn": lambda model, steps: by_trainer(model, steps, train_fn=lambda epoch, step: None),
}


def seconds(make, steps, way):
    """After a run that has recorded the model's programs."""
    model = make().learn(min(steps // 4, 2048))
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
