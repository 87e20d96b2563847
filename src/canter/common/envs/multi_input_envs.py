"""The names of Stable-Baselines3's `common.envs.multi_input_envs`."""

from canter.envs.toy.grid import SimpleMultiObsEnv

__all__ = ["SimpleMultiObsEnv"]
