"""The libraries that are compared, and the workloads that each can do."""

from typing import NamedTuple

from benchmarks.workloads import WORKLOADS


class Library(NamedTuple):
    title: str
    colour: str
    module: str
    packages: tuple[str, ...]
    """Those whose versions the page gives."""
    rows: tuple[str, ...] = tuple(WORKLOADS)
    compiles: bool = False


_SHARED = ("ppo", "ppo-8-envs", "ppo-halfcheetah", "dqn", "sac", "td3", "atari-dqn", "ppo-tensor")
LIBRARIES = {
    "canter": Library("canter", "#d55e00", "canter", ("canter", "torch", "llvmlite", "gymnasium"), compiles=True),
    "sb3": Library("SB3", "#555555", "stable_baselines3", ("stable-baselines3", "sb3-contrib")),
    "sbx": Library("SBX", "#0072b2", "sbx", ("sbx-rl", "jax"), (*_SHARED, "sac-small", "tqc", "crossq"), True),
    "tianshou": Library(
        "Tianshou", "#009e73", "tianshou", ("tianshou", "torch"), (*_SHARED, "a2c", "sac-small", "atari-ppo")
    ),
    "cleanrl": Library("CleanRL", "#cc79a7", "cleanrl", ("cleanrl", "torch", "gymnasium"), (*_SHARED, "atari-ppo")),
    "rltools": Library(
        "RLtools", "#e6b800", "rltools", ("rltools", "mkl"), ("ppo-halfcheetah", "sac", "sac-small"), True
    ),
}
