"""CrossQ."""

from canter.crossq.crossq import CrossQ
from canter.crossq.policies import MlpPolicy

__all__ = ["CrossQ", "MlpPolicy"]
