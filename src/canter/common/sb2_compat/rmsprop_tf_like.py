"""RMSprop as TensorFlow 1 has it."""

from canter.ops.optimizers import RMSpropTFLike

__all__ = ["RMSpropTFLike"]
