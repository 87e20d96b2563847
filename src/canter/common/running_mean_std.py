"""The names of Stable-Baselines3's `common.running_mean_std`."""

from canter.envs.running_stats import RunningMeanStd

__all__ = ["RunningMeanStd"]
