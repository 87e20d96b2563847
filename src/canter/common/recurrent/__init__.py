"""The import paths of sb3-contrib's recurrent policies."""

from functools import partial

from canter.legacy import submodule

__getattr__ = partial(submodule, __name__)
