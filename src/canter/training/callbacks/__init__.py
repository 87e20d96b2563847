"""Code that `learn` calls as it trains."""

from canter.training.callbacks.base import BaseCallback, CallbackList, ConvertCallback, EventCallback, reads_locals
from canter.training.callbacks.evaluate import EvalCallback
from canter.training.callbacks.periodic import CheckpointCallback, EveryNTimesteps, LogEveryNTimesteps
from canter.training.callbacks.prepare import MaybeCallback, as_callback, is_silent, lasting_locals
from canter.training.callbacks.progress import ProgressBarCallback
from canter.training.callbacks.stopping import (
    StopTrainingOnMaxEpisodes,
    StopTrainingOnNoModelImprovement,
    StopTrainingOnRewardThreshold,
)

__all__ = [
    "BaseCallback",
    "CallbackList",
    "CheckpointCallback",
    "ConvertCallback",
    "EvalCallback",
    "EventCallback",
    "EveryNTimesteps",
    "LogEveryNTimesteps",
    "MaybeCallback",
    "ProgressBarCallback",
    "StopTrainingOnMaxEpisodes",
    "StopTrainingOnNoModelImprovement",
    "StopTrainingOnRewardThreshold",
    "as_callback",
    "is_silent",
    "lasting_locals",
    "reads_locals",
]
