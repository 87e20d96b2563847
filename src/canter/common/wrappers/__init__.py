"""The names of sb3-contrib's `common.wrappers`."""

from functools import partial

from canter.envs.wrappers import ActionMasker, TimeFeatureWrapper
from canter.legacy import submodule

__all__ = ["ActionMasker", "TimeFeatureWrapper"]

__getattr__ = partial(submodule, __name__)
