"""The names of Stable-Baselines3's `common.vec_env.vec_extract_dict_obs`."""

from canter.envs.reshape import VecExtractDictObs

__all__ = ["VecExtractDictObs"]
