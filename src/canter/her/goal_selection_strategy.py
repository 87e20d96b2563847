"""Where hindsight goals come from."""

from canter.data.replay.her import KEY_TO_GOAL_STRATEGY, GoalSelectionStrategy

__all__ = ["KEY_TO_GOAL_STRATEGY", "GoalSelectionStrategy"]
