"""The names of sb3-contrib's `common.wrappers`."""

from functools import partial

from canter import _submodule
from canter.envs.wrappers import ActionMasker, TimeFeatureWrapper

__all__ = ["ActionMasker", "TimeFeatureWrapper"]

__getattr__ = partial(_submodule, __name__)
