"""Rainbow."""

from canter.dqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.rainbow.rainbow import Rainbow

__all__ = ["CnnPolicy", "MlpPolicy", "MultiInputPolicy", "Rainbow"]
