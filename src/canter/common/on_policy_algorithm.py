"""The base of on-policy algorithms."""

from canter.training.on_policy import Evaluation, OnPolicyAlgorithm

__all__ = ["Evaluation", "OnPolicyAlgorithm"]
