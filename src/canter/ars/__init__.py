"""Augmented Random Search."""

from canter.ars.ars import ARS
from canter.ars.policies import LinearPolicy, MlpPolicy

__all__ = ["ARS", "LinearPolicy", "MlpPolicy"]
