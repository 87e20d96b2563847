"""The names of sb3-contrib's `common.wrappers`."""

from canter.envs.wrappers import ActionMasker, TimeFeatureWrapper

__all__ = ["ActionMasker", "TimeFeatureWrapper"]
