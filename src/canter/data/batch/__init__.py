"""`Batch`: nested arrays that are indexed, joined and converted as one (docs/batch.md).

`core` is the class, and `convert` the functions beside it. They rest on `tree` (walks over the nesting) and `leaves`
(what is done to one value), through `parsing`, `joining`, `writing`, `nulls`, `equality` and `distributions`.
"""

from canter.data.batch.convert import to_numpy, to_torch, to_torch_as
from canter.data.batch.core import Batch
from canter.data.batch.distributions import get_sliced_dist
from canter.data.batch.tree import IndexType

__all__ = ["Batch", "IndexType", "get_sliced_dist", "to_numpy", "to_torch", "to_torch_as"]
