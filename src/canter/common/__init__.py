"""Stable-Baselines3's import paths. These modules only re-export."""

from functools import partial

from canter import _submodule
from canter.legacy import guide_module

__getattr__ = partial(_submodule, __name__)
guide_module(__name__)
