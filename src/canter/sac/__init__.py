"""Soft actor-critic."""

from canter.sac.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.sac.sac import SAC

__all__ = ["SAC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
