"""Deep deterministic policy gradient."""

from canter.ddpg.ddpg import DDPG
from canter.ddpg.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.legacy import guide_module

__all__ = ["DDPG", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]


guide_module(__name__)
