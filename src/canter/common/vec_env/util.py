"""The names of Stable-Baselines3's `common.vec_env.util`."""

from canter.envs.keyed import dict_to_obs, obs_space_info

__all__ = ["dict_to_obs", "obs_space_info"]
