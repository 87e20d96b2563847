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
