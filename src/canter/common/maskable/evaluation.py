"""The names of sb3-contrib's `common.maskable.evaluation`."""

from canter.training.masked_evaluation import evaluate_policy

__all__ = ["evaluate_policy"]
