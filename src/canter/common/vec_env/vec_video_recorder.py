"""The names of Stable-Baselines3's `common.vec_env.vec_video_recorder`."""

from canter.envs.video import VecVideoRecorder

__all__ = ["VecVideoRecorder"]
