"""Speed, compile time and peak memory beside Stable-Baselines3: python benchmarks/speed.py [WORKLOAD ...]

Each measurement is a new process with an empty code cache, and a row is the median of `--rounds`. Stable-Baselines3
gets the better of one thread and all threads. Run it on an idle machine. HalfCheetah needs gymnasium[mujoco].
"""

import argparse
import importlib
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch


class Workload(NamedTuple):
    algorithm: str
    env: str
    steps: int
    n_envs: int = 1
    options: dict[str, Any] = {}
    variant: str = ""
    backend: str = "auto"


WORKLOADS = {
    "ppo": Workload("PPO", "CartPole-v1", 8192),
    "ppo-8-envs": Workload("PPO", "CartPole-v1", 16384, 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5", 8192),
    "ppo-own-env": Workload("PPO", "CartPole-v1", 8192, variant="own env"),
    "ppo-customised": Workload("PPO", "CartPole-v1", 8192, variant="customised"),
    "ppo-wide": Workload("PPO", "CartPole-v1", 4096, options={"policy_kwargs": {"net_arch": [256, 256]}}),
    "ppo-images": Workload("PPO", "", 1024, 4, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}, "images"),
    "a2c": Workload("A2C", "CartPole-v1", 6000),
    "ppo-eager": Workload("PPO", "CartPole-v1", 4096, backend="eager"),
    "a2c-eager": Workload("A2C", "CartPole-v1", 3000, backend="eager"),
}


class OwnWrapper(gym.Wrapper):
    """User code in the environment, after which canter checks its guards on every step."""


class Screen(gym.Env):
    """Atari's shapes at almost no cost, so that the row measures the network."""

    observation_space = gym.spaces.Box(0, 255, (4, 84, 84), np.uint8)
    action_space = gym.spaces.Discrete(6)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.frame = self.np_random.integers(0, 256, (4, 84, 84), np.uint8)
        return self.frame, {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.frame, float(action == 0), self.np_random.random() < 0.01, False, {}


def build(library: str, workload: Workload) -> tuple[Any, Any]:
    def common(name: str) -> Any:
        return importlib.import_module(f"{library}.common.{name}")

    class TwoLayers(common("torch_layers").BaseFeaturesExtractor):
        def __init__(self, space: gym.spaces.Box) -> None:
            super().__init__(space, 32)
            self.inner, self.outer = torch.nn.Linear(space.shape[0], 32), torch.nn.Linear(32, 32)

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            hidden = self.inner(observations).relu()
            return hidden + self.outer(hidden).relu()

    def log_reward(variables: Any, _: Any) -> bool:
        variables["self"].logger.record("reward", variables["rewards"][0])
        return True

    wrapper = OwnWrapper if workload.variant == "own env" else None
    env = common("env_util").make_vec_env(workload.env or Screen, workload.n_envs, seed=0, wrapper_class=wrapper)
    options, callback = dict(workload.options), None
    if workload.variant == "customised":
        env, callback = common("vec_env").VecNormalize(env), log_reward
        options["policy_kwargs"] = {"features_extractor_class": TwoLayers}
    algorithm = getattr(importlib.import_module(library), workload.algorithm)
    return algorithm("MlpPolicy" if workload.env else "CnnPolicy", env, seed=0, device="cpu", **options), callback


def train(library: str, name: str) -> None:
    """Compile time is what the first rollout and update take beyond the second."""
    workload = WORKLOADS[name]
    model, callback = build(library, workload)
    importlib.import_module("llvmlite.binding" if library == "canter" else "torch")
    seconds = []
    for steps in (1, 1, workload.steps):
        start = time.perf_counter()
        model.learn(steps, callback, reset_num_timesteps=False)
        seconds.append(time.perf_counter() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(json.dumps({"speed": workload.steps / seconds[2], "compile": seconds[0] - seconds[1], "memory": megabytes}))


def measure(library: str, name: str, **variables: str) -> dict[str, float]:
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | variables
    command = [sys.executable, __file__, name, "--train", library]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def one_round(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"CANTER_CACHE_DIR": cache, "CANTER_BACKEND": WORKLOADS[name].backend}
        cold, cached = (measure("canter", name, **settings) for _ in range(2))
    peers = [measure("stable_baselines3", name, OMP_NUM_THREADS=str(threads)) for threads in (1, os.cpu_count())]
    peer = max(peers, key=lambda result: result["speed"])
    return [cold["speed"], peer["speed"], cold["compile"], cached["compile"], cold["memory"], peer["memory"]]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.train:
        return train(arguments.train, arguments.names[0])
    print("| Workload | Steps/s | SB3 steps/s | Speed-up | Compile, cold | Compile, cached | Peak memory, of SB3's |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for name in arguments.names or WORKLOADS:
        rounds = [one_round(name) for _ in range(arguments.rounds)]
        ours, theirs, cold, cached, memory, peer_memory = map(statistics.median, zip(*rounds))
        compiling = "- | -" if WORKLOADS[name].backend == "eager" else f"{cold:.2f} s | {cached:.2f} s"
        row = f"{ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}x | {compiling} | {memory / peer_memory:.2f}"
        print(f"| `{name}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
