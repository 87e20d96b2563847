"""The names of Stable-Baselines3's `common.vec_env.base_vec_env`."""

from canter.envs.base import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn, VecEnvWrapper
from canter.envs.rendering import tile_images
from canter.envs.worker import CloudpickleWrapper

__all__ = [
    "CloudpickleWrapper",
    "VecEnv",
    "VecEnvIndices",
    "VecEnvObs",
    "VecEnvStepReturn",
    "VecEnvWrapper",
    "tile_images",
]
