"""Names for annotations, and the records that buffers hand out."""

from canter.data.samples import DictRolloutBufferSamples, RolloutBufferSamples
from canter.ops.schedules import Schedule
from canter.training.aliases import (
    GymEnv,
    GymObs,
    GymResetReturn,
    GymStepReturn,
    OptimizerStateDict,
    PolicyPredictor,
    PyTorchObs,
    TensorDict,
)
from canter.training.callbacks import MaybeCallback

__all__ = [
    "DictRolloutBufferSamples",
    "GymEnv",
    "GymObs",
    "GymResetReturn",
    "GymStepReturn",
    "MaybeCallback",
    "OptimizerStateDict",
    "PolicyPredictor",
    "PyTorchObs",
    "RolloutBufferSamples",
    "Schedule",
    "TensorDict",
]
