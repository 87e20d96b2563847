"""The names of Stable-Baselines3's `common.envs.bit_flipping_env`."""

from canter.envs.toy.bit_flipping import BitFlippingEnv

__all__ = ["BitFlippingEnv"]
