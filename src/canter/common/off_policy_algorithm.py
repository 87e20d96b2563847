"""The base of off-policy algorithms."""

from canter.data.samples import Transitions
from canter.training.off_policy import OffPolicyAlgorithm
from canter.training.updates import Descent, Outcome

__all__ = ["Descent", "OffPolicyAlgorithm", "Outcome", "Transitions"]
