"""The names of sb3-contrib's `common.maskable.callbacks`."""

from canter.training.masked_evaluation import MaskableEvalCallback

__all__ = ["MaskableEvalCallback"]
