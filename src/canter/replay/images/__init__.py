"""Convolutions: the order that their images are stored in, their lowering to products, and the kernel for those."""

from canter.replay.images import batch_norm, convolutions

__all__ = ["batch_norm", "convolutions"]
