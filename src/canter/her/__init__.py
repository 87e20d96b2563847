"""Hindsight experience replay."""

from canter.data.replay import GoalSelectionStrategy, HerReplayBuffer

__all__ = ["GoalSelectionStrategy", "HerReplayBuffer"]
