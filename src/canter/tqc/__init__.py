"""Truncated quantile critics."""

from canter.tqc.policies import CnnPolicy, MlpPolicy, MultiInputPolicy
from canter.tqc.tqc import TQC

__all__ = ["TQC", "CnnPolicy", "MlpPolicy", "MultiInputPolicy"]
