"""Names for annotations, and the records that buffers hand out."""

from canter.data.samples import (
    DictReplayBufferSamples,
    DictRolloutBufferSamples,
    ReplayBufferSamples,
    RolloutBufferSamples,
)
from canter.envs.atari.wrappers import AtariResetReturn, AtariStepReturn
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
from canter.training.transitions import RolloutReturn, TrainFreq, TrainFrequencyUnit

__all__ = [
    "AtariResetReturn",
    "AtariStepReturn",
    "DictReplayBufferSamples",
    "DictRolloutBufferSamples",
    "GymEnv",
    "GymObs",
    "GymResetReturn",
    "GymStepReturn",
    "MaybeCallback",
    "OptimizerStateDict",
    "PolicyPredictor",
    "PyTorchObs",
    "ReplayBufferSamples",
    "RolloutBufferSamples",
    "RolloutReturn",
    "Schedule",
    "TensorDict",
    "TrainFreq",
    "TrainFrequencyUnit",
]
