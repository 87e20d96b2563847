"""The names of Stable-Baselines3's `common.vec_env.stacked_observations`."""

from canter.envs.frame_stack import StackedObservations
from canter.legacy import guide_module

__all__ = ["StackedObservations"]

guide_module(__name__)
