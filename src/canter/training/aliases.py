"""Names for annotating users' programs."""

from typing import Any, Protocol, SupportsFloat

import gymnasium as gym
import numpy as np
from torch import Tensor

from canter.envs.base import VecEnv

GymEnv = gym.Env | VecEnv
GymObs = np.ndarray | int | tuple[Any, ...] | dict[str, Any]
GymResetReturn = tuple[GymObs, dict[str, Any]]
GymStepReturn = tuple[GymObs, SupportsFloat, bool, bool, dict[str, Any]]
TensorDict = dict[str, Tensor]
PyTorchObs = Tensor | TensorDict
OptimizerStateDict = dict[str, Any]


class PolicyPredictor(Protocol):
    """Anything that `evaluate_policy` can run."""

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
    ) -> tuple[Any, tuple[np.ndarray, ...] | None]: ...
