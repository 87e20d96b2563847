"""Quantile regression DQN."""

from canter.qrdqn.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.qrdqn.qrdqn import QRDQN

__all__ = ["QRDQN", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
