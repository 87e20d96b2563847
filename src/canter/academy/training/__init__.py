"""Training several brains at once in any world: what `canter learn` does (docs/learn.md)."""

from canter.academy.training.entry import learn
from canter.academy.training.results import BrainResult, Result

__all__ = ["BrainResult", "Result", "learn"]
