"""Several processes that train one model, as under `torchrun` (docs/distributed.md)."""

import importlib
from typing import TYPE_CHECKING

from canter.distributed.launch import RankError, alone, rank, world_size

__all__ = ["RankError", "alone", "average", "average_gradients", "rank", "world_size"]

if TYPE_CHECKING:
    from canter.distributed.tensors import average, average_gradients
else:

    def __getattr__(name: str) -> object:
        """These two need PyTorch, which an environment's worker does without."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.tensors"), name)
