"""Each algorithm as the trainer of one brain."""

import importlib
from typing import Any

from canter.academy.settings.schema import BehaviorSettings

_CLASSES = {"ppo": "PPOLearner", "sac": "SACLearner"}


def learner_class(settings: BehaviorSettings) -> Any:
    """Only the algorithm that is asked for is imported."""
    return getattr(importlib.import_module(f"{__name__}.{settings.trainer_type}"), _CLASSES[settings.trainer_type])
