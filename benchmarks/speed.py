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
import torch


class Workload(NamedTuple):
    algorithm: str
    env: str
    steps: int
    n_envs: int = 1
    options: dict[str, Any] = {}
    variant: str = ""
    backend: str = "auto"
    warm_up: int = 1


PONG = "PongNoFrameskip-v4"
SMALL = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
SBX_AS_SB3 = {"DQN": {"policy_kwargs": {"net_arch": [64, 64]}}, "TD3": {"policy_kwargs": {"net_arch": [400, 300]}}}
"""Where SBX has other networks by default."""
WORKLOADS = {
    "ppo": Workload("PPO", "CartPole-v1", 6144),
    "ppo-8-envs": Workload("PPO", "CartPole-v1", 16384, 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5", 4096),
    "ppo-customised": Workload("PPO", "CartPole-v1", 4096, variant="customised"),
    "a2c": Workload("A2C", "CartPole-v1", 4000),
    "maskable-ppo": Workload("MaskablePPO", "CartPole-v1", 4096, variant="own env"),
    "recurrent-ppo": Workload("RecurrentPPO", "CartPole-v1", 512, 2, {"policy_kwargs": {"lstm_hidden_size": 64}}),
    "recurrent-ppo-256": Workload("RecurrentPPO", "CartPole-v1", 256, 2),
    "trpo": Workload("TRPO", "CartPole-v1", 4096),
    "ars": Workload("ARS", "Pendulum-v1", 6400),
    "dqn": Workload("DQN", "CartPole-v1", 6000, warm_up=500),
    "dqn-own-env": Workload("DQN", "CartPole-v1", 4000, variant="own env", warm_up=500),
    "sac": Workload("SAC", "Pendulum-v1", 200, warm_up=110),
    "sac-small": Workload("SAC", "Pendulum-v1", 500, options=SMALL, warm_up=110),
    "td3": Workload("TD3", "HalfCheetah-v5", 200, warm_up=110),
    "tqc": Workload("TQC", "Pendulum-v1", 200, warm_up=110),
    "crossq": Workload("CrossQ", "Pendulum-v1", 36, warm_up=106),
    "atari-ppo": Workload("PPO", PONG, 1024, 8, {"n_steps": 128, "batch_size": 256, "n_epochs": 4}),
    "atari-dqn": Workload("DQN", PONG, 400, options={"buffer_size": 10_000}, warm_up=120),
    "ppo-eager": Workload("PPO", "CartPole-v1", 2048, backend="eager"),
}


class OwnWrapper(gym.Wrapper):
    """User code in the environment, after which canter checks its guards on every step."""

    def action_masks(self) -> list[bool]:
        return [True, True]


def build(library: str, workload: Workload) -> tuple[Any, Any]:
    def common(name: str) -> Any:
        return importlib.import_module(f"{'canter' if library == 'canter' else 'stable_baselines3'}.common.{name}")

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
    if workload.env == PONG:
        importlib.import_module("ale_py")
        env = common("vec_env").VecFrameStack(common("env_util").make_atari_env(PONG, workload.n_envs, seed=0), 4)
    else:
        env = common("env_util").make_vec_env(workload.env, workload.n_envs, seed=0, wrapper_class=wrapper)
    options, callback = dict(workload.options), None
    if workload.variant == "customised":
        env, callback = common("vec_env").VecNormalize(env), log_reward
        options["policy_kwargs"] = {"features_extractor_class": TwoLayers}
    in_contrib = library == "stable_baselines3" and not hasattr(importlib.import_module(library), workload.algorithm)
    algorithm = getattr(importlib.import_module("sb3_contrib" if in_contrib else library), workload.algorithm)
    if library == "sbx" and workload.env != PONG:
        options = SBX_AS_SB3.get(workload.algorithm, {}) | options
    policy = "MlpLstmPolicy" if workload.algorithm == "RecurrentPPO" else "MlpPolicy"
    return algorithm("CnnPolicy" if workload.env == PONG else policy, env, seed=0, device="cpu", **options), callback


def train(library: str, name: str) -> None:
    """Compile time is what canter spends in recording steps and in making programs of them."""
    workload = WORKLOADS[name]
    model, callback = build(library, workload)
    importlib.import_module("llvmlite.binding" if library == "canter" else "torch")
    model.learn(workload.warm_up, callback)
    start = time.perf_counter()
    model.learn(workload.steps, callback, reset_num_timesteps=False)
    speed = workload.steps / (time.perf_counter() - start)
    compiling = model.backend_report().compile_seconds if library == "canter" else 0
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    print(json.dumps({"speed": speed, "compile": compiling, "memory": megabytes}))


def measure(library: str, name: str, python: str = sys.executable, **variables: str) -> dict[str, float]:
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"} | variables
    command = [python, __file__, name, "--train", library]
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def one_round(name: str) -> list[float]:
    with tempfile.TemporaryDirectory() as cache:
        settings = {"CANTER_CACHE_DIR": cache, "CANTER_BACKEND": WORKLOADS[name].backend}
        cold, cached = (measure("canter", name, **settings) for _ in range(2))
    peers = [measure("stable_baselines3", name, OMP_NUM_THREADS=str(threads)) for threads in (1, os.cpu_count())]
    peer = max(peers, key=lambda result: result["speed"])
    return [cold["speed"], peer["speed"], cold["compile"], cached["compile"], cold["memory"], peer["memory"]]


def sbx_has(workload: Workload) -> bool:
    return not workload.variant and workload.backend == "auto" and workload.algorithm != "A2C"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--train", help=argparse.SUPPRESS)
    parser.add_argument("--sbx", metavar="PYTHON", help="an interpreter that has sbx-rl, to add a column for that")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    if arguments.train:
        return train(arguments.train, arguments.names[0])
    print("| Workload | Steps/s | SB3's | Speed-up | SBX's | Compile, cold | Compile, cached | Peak memory, of SB3's |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    for name in arguments.names or WORKLOADS:
        rounds = [one_round(name) for _ in range(arguments.rounds)]
        ours, theirs, cold, cached, memory, peer_memory = map(statistics.median, zip(*rounds))
        compiling = "- | -" if WORKLOADS[name].backend == "eager" else f"{cold:.2f} s | {cached:.2f} s"
        sbx = "-"
        if arguments.sbx and sbx_has(WORKLOADS[name]):
            speeds = [measure("sbx", name, arguments.sbx)["speed"] for _ in range(arguments.rounds)]
            sbx = f"{statistics.median(speeds):,.0f}"
        row = f"{ours:,.0f} | {theirs:,.0f} | {ours / theirs:.1f}x | {sbx} | {compiling} | {memory / peer_memory:.2f}"
        print(f"| `{name}` | {row} |", flush=True)


if __name__ == "__main__":
    main()
