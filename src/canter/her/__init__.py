"""Hindsight experience replay."""

from canter.data.replay import GoalSelectionStrategy, HerReplayBuffer
from canter.legacy import guide_module

__all__ = ["GoalSelectionStrategy", "HerReplayBuffer"]


guide_module(__name__)
