"""The names of Stable-Baselines3's `common.envs`."""

from functools import partial

from canter.envs.toy.bit_flipping import BitFlippingEnv
from canter.envs.toy.grid import SimpleMultiObsEnv
from canter.envs.toy.identity import (
    FakeImageEnv,
    IdentityEnv,
    IdentityEnvBox,
    IdentityEnvMultiBinary,
    IdentityEnvMultiDiscrete,
)
from canter.envs.toy.invalid_actions import (
    InvalidActionEnvDiscrete,
    InvalidActionEnvMultiBinary,
    InvalidActionEnvMultiDiscrete,
)
from canter.legacy import submodule

__all__ = [
    "BitFlippingEnv",
    "FakeImageEnv",
    "IdentityEnv",
    "IdentityEnvBox",
    "IdentityEnvMultiBinary",
    "IdentityEnvMultiDiscrete",
    "InvalidActionEnvDiscrete",
    "InvalidActionEnvMultiBinary",
    "InvalidActionEnvMultiDiscrete",
    "SimpleMultiObsEnv",
]

__getattr__ = partial(submodule, __name__)
