"""The names of Stable-Baselines3's `common.vec_env.vec_check_nan`."""

from canter.envs.check_nan import VecCheckNan

__all__ = ["VecCheckNan"]
