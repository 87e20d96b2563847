"""The names of Stable-Baselines3's `common.env_checker`."""

from canter.envs.checker import check_env

__all__ = ["check_env"]
