"""Twin delayed DDPG."""

from canter.td3.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.td3.td3 import TD3

__all__ = ["TD3", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
