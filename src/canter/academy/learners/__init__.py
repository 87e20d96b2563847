"""Each algorithm as the trainer of one brain."""

import importlib
from typing import Any

from canter.academy.settings.schema import BehaviorSettings

_CLASSES = {"ppo": "PPOLearner", "sac": "SACLearner", "poca": "POCALearner"}
_STUDENTS = {"offline_bc": ("cloning", "OfflineStudent"), "online_bc": ("cloning_online", "OnlineStudent")}


def learner_class(settings: BehaviorSettings, trains: bool = True) -> Any:
    """Only the algorithm that is asked for is imported. One that will not train reads no demonstrations to clone."""
    kind = settings.trainer_type
    if kind in _STUDENTS:
        return _find(*_STUDENTS[kind]) if trains else _find("cloning", "Student")
    learner = _find(kind, _CLASSES[kind])
    return _find("cloning", "with_cloning")(learner) if trains and settings.behavioral_cloning else learner


def _find(module: str, name: str) -> Any:
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)
