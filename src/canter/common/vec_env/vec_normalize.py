"""The names of Stable-Baselines3's `common.vec_env.vec_normalize`."""

from canter.envs.normalize import VecNormalize

__all__ = ["VecNormalize"]
