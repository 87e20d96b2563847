"""PPO with action masks."""

from canter.ppo_mask.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.ppo_mask.ppo_mask import MaskablePPO

__all__ = ["CnnPolicy", "MaskablePPO", "MlpPolicy", "MultiInputPolicy"]
