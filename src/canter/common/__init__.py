"""Stable-Baselines3's import paths. These modules only re-export."""

from functools import partial

from canter.legacy import guide_module, submodule

__getattr__ = partial(submodule, __name__)
guide_module(__name__)
