"""The names of sb3-contrib's `common.wrappers.time_feature`."""

from canter.envs.wrappers import TimeFeatureObs, TimeFeatureWrapper

__all__ = ["TimeFeatureObs", "TimeFeatureWrapper"]
