"""Steps a second of whole training on the tensor CartPole, beside Gymnasium's: `python benchmarks/tensor_envs.py`."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import stable_baselines3
import torch

from canter import A2C, PPO
from canter.common.env_util import make_vec_env
from canter.envs.classic import CartPole

WIDE = {"n_steps": 32, "batch_size": 2048, "n_epochs": 1}
ROWS: dict[str, Callable[[], Any]] = {
    "SB3 PPO, Gymnasium": lambda: stable_baselines3.PPO("MlpPolicy", "CartPole-v1", seed=0, device="cpu"),
    "PPO, Gymnasium": lambda: PPO("MlpPolicy", "CartPole-v1", seed=0),
    "PPO, tensors": lambda: PPO("MlpPolicy", CartPole(), seed=0),
    "A2C, Gymnasium": lambda: A2C("MlpPolicy", "CartPole-v1", seed=0),
    "A2C, tensors": lambda: A2C("MlpPolicy", CartPole(), seed=0),
    "PPO, 256 envs, one epoch, Gymnasium": lambda: PPO("MlpPolicy", make_vec_env("CartPole-v1", 256), seed=0, **WIDE),
    "PPO, 256 envs, one epoch, tensors": lambda: PPO("MlpPolicy", CartPole(256), seed=0, **WIDE),
}


def measure(model: Any, seconds: float) -> tuple[float, float]:
    """The seconds that the first rollout and update take, and the steps a second after that."""
    steps, start = model.n_steps * model.n_envs, time.perf_counter()
    model.learn(steps)
    first = time.perf_counter() - start
    while True:
        start = time.perf_counter()
        model.learn(steps, reset_num_timesteps=False)
        if (taken := time.perf_counter() - start) >= seconds / 2:
            return first, steps / taken
        steps *= 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2.0, help="about how long each timing lasts")
    parser.add_argument("--only", default="", help="the rows with this in their name")
    arguments = parser.parse_args()
    threads = torch.get_num_threads()
    print("| Training | Steps a second | First iteration, s |\n|---|--:|--:|")
    for name in filter(lambda name: arguments.only in name, ROWS):
        torch.set_num_threads(1 if name.startswith("SB3") else threads)  # a network this small gains nothing from more
        first, rate = measure(ROWS[name](), arguments.seconds)
        print(f"| {name} | {rate:,.0f} | {first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
