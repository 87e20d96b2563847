"""The base of all algorithms."""

from canter.training.base import BaseAlgorithm

__all__ = ["BaseAlgorithm"]
