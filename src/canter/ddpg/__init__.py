"""Deep deterministic policy gradient."""

from canter.ddpg.ddpg import DDPG
from canter.ddpg.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["DDPG", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
