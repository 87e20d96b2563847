"""The names of Stable-Baselines3's `common.vec_env.stacked_observations`."""

from canter.envs.frame_stack import StackedObservations

__all__ = ["StackedObservations"]
