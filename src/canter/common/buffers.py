"""Buffers."""

from canter.data.buffers import BaseBuffer
from canter.data.rollout import DictRolloutBuffer, RolloutBuffer

__all__ = ["BaseBuffer", "DictRolloutBuffer", "RolloutBuffer"]
