"""Hindsight experience replay."""

from functools import partial

from canter import _submodule
from canter.data.replay import GoalSelectionStrategy, HerReplayBuffer
from canter.legacy import guide_module

__all__ = ["GoalSelectionStrategy", "HerReplayBuffer"]

__getattr__ = partial(_submodule, __name__)
guide_module(__name__)
