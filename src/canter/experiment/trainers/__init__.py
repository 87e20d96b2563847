"""Training by epoch, with test episodes in between, under Tianshou's names (docs/trainers.md)."""

from typing import Any

from canter.experiment.trainers.base import BaseTrainer
from canter.experiment.trainers.offline import OfflineTrainer
from canter.experiment.trainers.online import OffpolicyTrainer, OnpolicyTrainer
from canter.experiment.trainers.stats import EpochStats, InfoStats, TimingStats, TrainingStats
from canter.experiment.trainers.testing import test_episode
from canter.training.off_policy import OffPolicyAlgorithm

__all__ = [
    "BaseTrainer",
    "EpochStats",
    "InfoStats",
    "OfflineTrainer",
    "OffpolicyTrainer",
    "OnpolicyTrainer",
    "TimingStats",
    "TrainingStats",
    "test_episode",
    "trainer_class_for",
]


def trainer_class_for(model: Any) -> type[BaseTrainer]:
    """The trainer that suits a model which learns in an environment."""
    return OffpolicyTrainer if isinstance(model, OffPolicyAlgorithm) else OnpolicyTrainer
