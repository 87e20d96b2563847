"""The names of Stable-Baselines3's `common.envs.identity_env`."""

from canter.envs.toy.identity import (
    FakeImageEnv,
    IdentityEnv,
    IdentityEnvBox,
    IdentityEnvMultiBinary,
    IdentityEnvMultiDiscrete,
)

__all__ = ["FakeImageEnv", "IdentityEnv", "IdentityEnvBox", "IdentityEnvMultiBinary", "IdentityEnvMultiDiscrete"]
