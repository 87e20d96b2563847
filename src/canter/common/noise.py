"""Noise on actions and on weights."""

from canter.training.action_noise import (
    ActionNoise,
    NormalActionNoise,
    OrnsteinUhlenbeckActionNoise,
    VectorizedActionNoise,
)
from canter.training.parameter_noise import AdaptiveParamNoiseSpec

__all__ = [
    "ActionNoise",
    "AdaptiveParamNoiseSpec",
    "NormalActionNoise",
    "OrnsteinUhlenbeckActionNoise",
    "VectorizedActionNoise",
]
