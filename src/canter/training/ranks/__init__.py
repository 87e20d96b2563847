"""One model on several ranks: what they exchange around each rollout and update (docs/distributed.md)."""

from canter.training.ranks.team import Team, teamed

__all__ = ["Team", "teamed"]
