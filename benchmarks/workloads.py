"""The training jobs that the speed benchmarks time, and how a library with Stable-Baselines3's API builds them.

A peer's process imports this too, so it loads no library until one is asked for.
"""

import importlib
from typing import Any, NamedTuple

PONG = "PongNoFrameskip-v4"
LEARNING_STARTS = 100
PENDULUM_EPISODE = 200

_PPO = {"n_steps": 2048, "batch_size": 64, "n_epochs": 10, "net_arch": [64, 64]}
_SAC = {"train_freq": 1, "batch_size": 256, "buffer_size": 1_000_000, "net_arch": [256, 256]}
DEFAULTS: dict[str, dict[str, Any]] = {
    "PPO": _PPO,
    "MaskablePPO": _PPO,
    "RecurrentPPO": {"n_steps": 128},
    "TRPO": {"n_steps": 2048},
    "A2C": _PPO | {"n_steps": 5, "batch_size": 5, "n_epochs": 1},
    "ARS": {"n_delta": 8},
    "DQN": _SAC | {"train_freq": 4, "batch_size": 32, "target_update_interval": 10_000, "net_arch": [64, 64]},
    "QRDQN": {"train_freq": 4},
    "SAC": _SAC,
    "TQC": _SAC,
    "TD3": _SAC | {"policy_delay": 2, "net_arch": [400, 300]},
    "DDPG": {"train_freq": 1},
    "CrossQ": _SAC | {"policy_delay": 3, "net_arch": {"pi": [256, 256], "qf": [1024, 1024]}},
}
"""Those of Stable-Baselines3's defaults that decide the amount of work, for the peers that have others."""


class Workload(NamedTuple):
    algorithm: str
    env: str
    n_envs: int = 1
    options: dict[str, Any] = {}
    variant: str = ""
    """`customised`, `own env`, `tensor` or `full buffer`."""

    @property
    def settings(self) -> dict[str, Any]:
        """The options with the defaults filled in. On Pong, `net_arch` is what follows the convolutions."""
        dense = {"net_arch": [512]} if self.env == PONG else {}
        return DEFAULTS[self.algorithm] | dense | self.options | self.options.get("policy_kwargs", {})

    @property
    def cycle(self) -> int:
        """The number of steps after which the work repeats."""
        settings = self.settings
        if "train_freq" in settings:
            return settings["train_freq"] * settings.get("policy_delay", 1) * self.n_envs
        if self.algorithm == "ARS":
            return 2 * settings["n_delta"] * PENDULUM_EPISODE
        return settings["n_steps"] * self.n_envs

    @property
    def first(self) -> int:
        """The number of steps up to the end of the first update."""
        return LEARNING_STARTS + self.settings["train_freq"] if "train_freq" in self.settings else self.cycle

    @property
    def warm_up(self) -> int:
        """The number of steps, from the start, in which a library has compiled what it will."""
        return self.first + self.cycle * max(1, 12 // self.cycle)


SMALL = {"batch_size": 64, "policy_kwargs": {"net_arch": [64, 64]}}
GREEDY = {"exploration_initial_eps": 0.05}
"""A random action skips the network, so exploration must not depend on how long a library is timed for."""

WORKLOADS = {
    "ppo": Workload("PPO", "CartPole-v1"),
    "ppo-8-envs": Workload("PPO", "CartPole-v1", 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 20}),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5"),
    "ppo-customised": Workload("PPO", "CartPole-v1", variant="customised"),
    "ppo-tensor": Workload("PPO", "CartPole-v1", variant="tensor"),
    "ppo-tensor-256": Workload("PPO", "CartPole-v1", 256, {"n_steps": 32, "batch_size": 2048, "n_epochs": 1}, "tensor"),
    "a2c": Workload("A2C", "CartPole-v1"),
    "maskable-ppo": Workload("MaskablePPO", "CartPole-v1", variant="own env"),
    "recurrent-ppo": Workload("RecurrentPPO", "CartPole-v1", 2, {"policy_kwargs": {"lstm_hidden_size": 64}}),
    "trpo": Workload("TRPO", "CartPole-v1"),
    "ars": Workload("ARS", "Pendulum-v1"),
    "dqn": Workload("DQN", "CartPole-v1", options=GREEDY),
    "sac": Workload("SAC", "Pendulum-v1"),
    "sac-small": Workload("SAC", "Pendulum-v1", options=SMALL),
    "td3": Workload("TD3", "HalfCheetah-v5"),
    "tqc": Workload("TQC", "Pendulum-v1"),
    "crossq": Workload("CrossQ", "Pendulum-v1"),
    "atari-ppo": Workload("PPO", PONG, 8, {"n_steps": 32, "batch_size": 256, "n_epochs": 4}),
    "atari-dqn": Workload("DQN", PONG, options=GREEDY | {"buffer_size": 10_000}),
}


def _common(library: str, name: str) -> Any:
    return importlib.import_module(f"{'canter' if library == 'canter' else 'stable_baselines3'}.common.{name}")


def _environment(library: str, workload: Workload) -> Any:
    import gymnasium as gym

    class OwnWrapper(gym.Wrapper):
        """User code in the environment, after which canter checks its guards on every step."""

        def action_masks(self) -> list[bool]:
            return [True, True]

    if workload.variant == "tensor":
        return importlib.import_module("canter.envs.classic").CartPole(num_envs=workload.n_envs)
    makers, wrappers = _common(library, "env_util"), _common(library, "vec_env")
    if workload.env == PONG:
        importlib.import_module("ale_py")
        return wrappers.VecFrameStack(makers.make_atari_env(PONG, workload.n_envs, seed=0), 4)
    wrapper = OwnWrapper if workload.variant == "own env" else None
    env = makers.make_vec_env(workload.env, workload.n_envs, seed=0, wrapper_class=wrapper)
    return wrappers.VecNormalize(env) if workload.variant == "customised" else env


def _own_extractor(library: str) -> type:
    import torch

    class TwoLayers(_common(library, "torch_layers").BaseFeaturesExtractor):
        def __init__(self, space: Any) -> None:
            super().__init__(space, 32)
            self.inner, self.outer = torch.nn.Linear(space.shape[0], 32), torch.nn.Linear(32, 32)

        def forward(self, observations: torch.Tensor) -> torch.Tensor:
            hidden = self.inner(observations).relu()
            return hidden + self.outer(hidden).relu()

    return TwoLayers


def _log_reward(variables: Any, _: Any) -> bool:
    variables["self"].logger.record("reward", variables["rewards"][0])
    return True


def build(library: str, workload: Workload) -> tuple[Any, Any]:
    """A model and its callback. `library` is `canter`, `stable_baselines3` or `sbx`."""
    options, callback = dict(workload.options), None
    if workload.variant == "customised":
        options["policy_kwargs"], callback = {"features_extractor_class": _own_extractor(library)}, _log_reward
    if library == "sbx":
        options = workload.settings
        options["policy_kwargs"] = {"net_arch": options.pop("net_arch")}
    in_contrib = library == "stable_baselines3" and not hasattr(importlib.import_module(library), workload.algorithm)
    algorithm = getattr(importlib.import_module("sb3_contrib" if in_contrib else library), workload.algorithm)
    policy = "MlpLstmPolicy" if workload.algorithm == "RecurrentPPO" else "MlpPolicy"
    env = _environment(library, workload)
    return algorithm("CnnPolicy" if workload.env == PONG else policy, env, seed=0, device="cpu", **options), callback
