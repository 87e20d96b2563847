"""TD3 with behaviour cloning, for learning from a dataset."""

from canter.td3_bc.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.td3_bc.td3_bc import TD3BC

__all__ = ["TD3BC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
