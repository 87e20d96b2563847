"""The names of Stable-Baselines3's `common.vec_env.patch_gym`."""

from canter.envs.contract import require_gymnasium as _patch_env

__all__ = ["_patch_env"]
