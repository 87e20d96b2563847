"""The names of Stable-Baselines3's `common.vec_env.vec_monitor`."""

from canter.envs.vec_monitor import VecMonitor

__all__ = ["VecMonitor"]
