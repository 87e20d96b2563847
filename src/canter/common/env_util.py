"""The names of Stable-Baselines3's `common.env_util`."""

from canter.envs.atari.vector import make_ale_vec_env
from canter.envs.atari.wrappers import AtariWrapper
from canter.envs.dummy import DummyVecEnv
from canter.envs.lookup import is_wrapped, unwrap_wrapper
from canter.envs.make import make_atari_env, make_vec_env
from canter.envs.subproc import SubprocVecEnv

__all__ = [
    "AtariWrapper",
    "DummyVecEnv",
    "SubprocVecEnv",
    "is_wrapped",
    "make_ale_vec_env",
    "make_atari_env",
    "make_vec_env",
    "unwrap_wrapper",
]
