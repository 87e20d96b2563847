"""Hindsight experience replay."""

from functools import partial

from canter.data.replay import GoalSelectionStrategy, HerReplayBuffer
from canter.legacy import guide_module, submodule

__all__ = ["GoalSelectionStrategy", "HerReplayBuffer"]

__getattr__ = partial(submodule, __name__)
guide_module(__name__)
