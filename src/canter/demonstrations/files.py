"""Finding and opening demonstrations, whatever their format, and saving them."""

from typing import Any

from gymnasium import spaces

from canter.demonstrations.dataset import Demonstrations
from canter.demonstrations.errors import DemonstrationError


def as_demonstrations(
    source: Any, observation_space: spaces.Space | None = None, action_space: spaces.Space | None = None
) -> Demonstrations:
    if not isinstance(source, Demonstrations):
        raise DemonstrationError(f"Cannot read {source}.")
    return (
        source if observation_space is None or action_space is None else source.fitted(observation_space, action_space)
    )
