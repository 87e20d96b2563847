"""The names of Stable-Baselines3's `common.vec_env.subproc_vec_env`."""

from canter.envs.subproc import SubprocVecEnv

__all__ = ["SubprocVecEnv"]
