"""Trust Region Policy Optimization."""

from canter.trpo.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.trpo.trpo import TRPO

__all__ = ["TRPO", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
