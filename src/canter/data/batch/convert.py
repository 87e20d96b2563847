"""Conversion of any value between NumPy and PyTorch."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.batch import leaves, parsing
from canter.data.batch.core import Batch


def to_numpy(x: Any) -> Any:
    """An array, or a `Batch` of arrays for a dict, a batch or a list of them. A batch is copied; a tensor is not."""
    if isinstance(x, Batch):
        return Batch.to_numpy(x)
    if isinstance(x, (list, tuple, *parsing.RECORDS)):
        x = parsing.parse(x, Batch, ())
    if isinstance(x, Batch):
        Batch.to_numpy_(x)
        return x
    return np.asanyarray(leaves.as_numpy(x))


def to_torch(x: Any, dtype: torch.dtype | None = None, device: leaves.Device = "cpu") -> Any:
    """A tensor, or for a dict, a batch or a list of them, the result of `Batch.to_torch`. An array is not copied."""
    if isinstance(x, (list, tuple, *parsing.RECORDS)):
        x = parsing.parse(x, Batch, ())
    return Batch.to_torch(x, dtype, device) if isinstance(x, Batch) else leaves.as_tensor(x, dtype, device)


def to_torch_as(x: Any, y: Tensor) -> Any:
    """`to_torch` with the dtype and device of `y`."""
    if not isinstance(y, Tensor):
        raise AssertionError(f"to_torch_as takes its dtype and device from a tensor, not a {type(y).__name__}")
    return to_torch(x, y.dtype, y.device)
