"""Convolutions: the order that their images are stored in, and their lowering to products."""

from canter.replay.images import batch_norm, convolutions

__all__ = ["batch_norm", "convolutions"]
