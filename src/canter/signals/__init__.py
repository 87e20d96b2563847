"""Rewards from elsewhere than the environment: from surprise, from novelty, and from likeness to an expert."""

from canter.signals.combined import RewardSignals
from canter.signals.records import Statistic, Trail, Transitions
from canter.signals.settings import GAIL, RND, Curiosity, Extrinsic, Signal, as_signals

__all__ = [
    "GAIL",
    "RND",
    "Curiosity",
    "Extrinsic",
    "RewardSignals",
    "Signal",
    "Statistic",
    "Trail",
    "Transitions",
    "as_signals",
]
