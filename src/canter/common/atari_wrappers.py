"""The names of Stable-Baselines3's `common.atari_wrappers`."""

from canter.envs.atari.wrappers import (
    AtariResetReturn,
    AtariStepReturn,
    AtariWrapper,
    ClipRewardEnv,
    EpisodicLifeEnv,
    FireResetEnv,
    MaxAndSkipEnv,
    NoopResetEnv,
    StickyActionEnv,
    WarpFrame,
)
from canter.legacy import guide_module

__all__ = [
    "AtariResetReturn",
    "AtariStepReturn",
    "AtariWrapper",
    "ClipRewardEnv",
    "EpisodicLifeEnv",
    "FireResetEnv",
    "MaxAndSkipEnv",
    "NoopResetEnv",
    "StickyActionEnv",
    "WarpFrame",
]

guide_module(__name__)
