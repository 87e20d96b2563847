"""The names of Stable-Baselines3's `common.vec_env.vec_transpose`."""

from canter.envs.reshape import VecTransposeImage

__all__ = ["VecTransposeImage"]
