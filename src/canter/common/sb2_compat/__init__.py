"""What matches Stable-Baselines 2."""

from functools import partial

from canter.legacy import submodule

__getattr__ = partial(submodule, __name__)
