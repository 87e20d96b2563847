"""The names of Stable-Baselines3's `common.vec_env.dummy_vec_env`."""

from canter.envs.dummy import DummyVecEnv

__all__ = ["DummyVecEnv"]
