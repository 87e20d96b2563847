"""Reinforcement learning with the Stable-Baselines3 API, replayed as machine code."""

from canter.a2c import A2C
from canter.ppo import PPO
from canter.replay import ReplayError
from canter.training.system import get_system_info
from canter.version import __version__

__all__ = ["A2C", "PPO", "ReplayError", "__version__", "get_system_info"]
