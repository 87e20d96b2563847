"""What matches Stable-Baselines 2."""

from functools import partial

from canter import _submodule

__getattr__ = partial(_submodule, __name__)
