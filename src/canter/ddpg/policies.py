"""The policies of DDPG, which are TD3's."""

from canter.legacy import guide_module
from canter.td3.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy"]


guide_module(__name__)
