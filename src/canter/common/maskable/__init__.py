"""The import paths of sb3-contrib's action masking."""

from functools import partial

from canter import _submodule

__getattr__ = partial(_submodule, __name__)
