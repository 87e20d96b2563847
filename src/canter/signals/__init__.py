"""Rewards from elsewhere than the environment: from surprise, from novelty, and from likeness to an expert."""

from canter.signals.combined import RewardSignals
from canter.signals.records import SignalBatch, Statistic, Trail
from canter.signals.settings import GAIL, RND, Curiosity, Extrinsic, Signal, as_signals

__all__ = [
    "GAIL",
    "RND",
    "Curiosity",
    "Extrinsic",
    "RewardSignals",
    "Signal",
    "SignalBatch",
    "Statistic",
    "Trail",
    "as_signals",
]
