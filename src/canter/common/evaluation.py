"""Measuring a policy's return."""

from canter.training.evaluation import evaluate_policy

__all__ = ["evaluate_policy"]
