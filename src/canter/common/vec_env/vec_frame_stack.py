"""The names of Stable-Baselines3's `common.vec_env.vec_frame_stack`."""

from canter.envs.frame_stack import VecFrameStack

__all__ = ["VecFrameStack"]
