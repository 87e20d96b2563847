"""Proximal Policy Optimization."""

from canter.ppo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.ppo.ppo import PPO

__all__ = ["PPO", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
