"""The base of all algorithms."""

from canter.envs.adapt import maybe_make_env
from canter.legacy import guide_module
from canter.training.base import BaseAlgorithm

__all__ = ["BaseAlgorithm", "maybe_make_env"]

guide_module(__name__)
