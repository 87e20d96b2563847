"""What is done to one value of a batch: an array, a tensor, a distribution, or any other object."""

import copy
from collections.abc import Collection
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from canter.data.batch.distributions import get_sliced_dist, map_parameters

Device = str | int | torch.device


def is_number(value: Any) -> bool:
    return isinstance(value, (np.number, np.bool_, Number))


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype.kind in "biufcm"


def boxed(value: Any) -> np.ndarray:
    """An array with no axes around an object, which NumPy is not allowed to look into."""
    box = np.empty((), object)
    box[()] = value
    return box


def settled(value: Any) -> Any:
    """A bare number, as indexing leaves it, back in the array that a batch stores it in."""
    return np.asanyarray(value) if is_number(value) else value


def as_stored(value: Any) -> Any:
    """A tensor, an array of numbers or one of objects. What has no axis stays the object that it is."""
    if isinstance(value, (str, bytes)):
        return value.item() if isinstance(value, np.generic) else value
    listed = isinstance(value, Collection) and not isinstance(value, np.ndarray) and len(value) > 0
    if listed and all(isinstance(item, Tensor) for item in value):
        return torch.stack(list(value))
    if listed and {Tensor, np.ndarray} <= set(map(type, value)):
        raise ValueError("tensors are mixed with arrays")
    try:
        array = np.asanyarray(value)
    except ValueError:  # rows of several lengths
        array = np.array(value, object)
    if is_numeric(array):
        return array
    if array.dtype.kind == "M":  # `astype` would leave bare integers of times finer than a microsecond
        array = np.array(list(array.flat), object).reshape(array.shape)
    elif array.dtype.kind in "SU" and listed:  # NumPy has made text of any number among the strings
        array = np.array(value, object)
    else:
        array = array.astype(object)
    if array.ndim == 0:
        return array.item()
    if any(issubclass(kind, Tensor) for kind in set(map(type, array.ravel()))):
        raise ValueError("tensors are mixed with other things")
    return array


def copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        # `deepcopy` refuses a tensor that was computed with gradients, and copies all the storage behind a view.
        return copy.deepcopy(value) if value.requires_grad and value.is_leaf else value.clone()
    return value if isinstance(value, Distribution) else copy.deepcopy(value)


def filler(value: np.ndarray | Tensor) -> int | None:
    """What stands for a missing element."""
    return None if isinstance(value, np.ndarray) and value.dtype == object else 0


def blank(like: np.ndarray | Tensor, rows: int) -> Any:
    """`rows` missing rows of an array or tensor."""
    shape = (rows, *like.shape[1:])
    return like.new_zeros(shape) if isinstance(like, Tensor) else np.full(shape, filler(like), like.dtype)


def n_rows(value: Any) -> int | None:
    """The size of the first axis, or None if there is no axis."""
    if isinstance(value, (np.ndarray, Tensor)):
        return len(value) if value.ndim else None
    return value.batch_shape[0] if isinstance(value, Distribution) and value.batch_shape else None


def index_for(value: Any, index: Any) -> Any:
    """NumPy takes a tensor of one element for an integer, even if it has an axis or is a mask."""
    if isinstance(value, np.ndarray):
        if isinstance(index, Tensor):
            return index.numpy(force=True)
        if type(index) is tuple:
            return tuple(index_for(value, part) for part in index)
    return index


def select(index: Any, value: Any) -> Any:
    if isinstance(value, (np.ndarray, Tensor)):
        return value[index_for(value, index)]
    if isinstance(value, Distribution):
        return get_sliced_dist(value, index)
    if isinstance(value, (str, bytes)):
        raise IndexError("a string is one value, and has no axis to index; give a list with a string for each row")
    return None if value is None else value[index]


def as_numpy(value: Any) -> Any:
    return value.numpy(force=True) if isinstance(value, Tensor) else settled(value)


def as_tensor(value: Any, dtype: torch.dtype | None, device: Device) -> Any:
    """Shares memory with `value` where PyTorch can."""
    if isinstance(value, Distribution):
        return map_parameters(value, lambda parameter: as_tensor(parameter, dtype, device))
    value = settled(value)
    if isinstance(value, np.ndarray) and is_numeric(value):
        if not (value.flags.writeable and value.dtype.isnative) or min(value.strides, default=0) < 0:
            value = value.astype(value.dtype.newbyteorder("="), order="C")
        value = torch.from_numpy(value)
    if not isinstance(value, Tensor):
        what = f"an array of dtype {value.dtype}" if isinstance(value, np.ndarray) else f"a {type(value).__name__}"
        raise TypeError(f"{what} cannot be converted to a tensor, which holds only numbers and booleans")
    return value.to(device=torch.device(device), dtype=dtype)
