"""Stable-Baselines3's import paths. These modules only re-export."""

from functools import partial

from canter import _submodule

__getattr__ = partial(_submodule, __name__)
