"""Searching for an algorithm's settings with Optuna. Importing this loads neither Optuna nor PyTorch."""

from canter.experiment.tuning.entry import tune

__all__ = ["tune"]
