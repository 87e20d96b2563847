"""Deep Q-learning."""

from canter.dqn.dqn import DQN
from canter.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy

__all__ = ["DQN", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
