"""The names of sb3-contrib's `common.wrappers.action_masker`."""

from canter.envs.wrappers import ActionMasker

__all__ = ["ActionMasker"]
