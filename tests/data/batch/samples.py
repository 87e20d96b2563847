"""Random nested data for either library's `Batch`, and a strict comparison that uses neither's `==`."""

import warnings
from typing import NamedTuple

import numpy as np
import torch
from hypothesis import strategies as st

from canter.data import Batch

ARRAYS = ("bool", "uint8", "int64", "float32", "float64", "complex64", "nans", "list", "tuple")
TENSORS = ("torch.bool", "torch.int64", "torch.float32", "torch.float64", "tensor list")
OBJECTS = ("str", "str list", "objects", "ragged", "ragged lists")
ODD = ("None", "scalar", "longer")
"""Values that do not follow the batch's first axis."""


class Column(NamedTuple):
    kind: str
    shape: tuple[int, ...]


def layouts(kinds=ARRAYS + TENSORS + OBJECTS, reserved=True):
    """Nested dicts of `Column`."""
    column = st.builds(Column, st.sampled_from(kinds), st.sampled_from([(), (), (1,), (2,), (3, 2)]))
    value = st.one_of(column, column, column, st.just({})) if reserved else column

    def level(values):
        return st.dictionaries(st.sampled_from("abcd"), values, min_size=1, max_size=3)

    return level(st.one_of(value, value, level(st.one_of(value, value, level(value)))))


def fill(layout, lead, seed):
    """Plain data whose values have the shape `lead + column.shape`. The same arguments give equal, separate data."""
    rng = np.random.default_rng(seed)

    def build(part):
        if isinstance(part, Column):
            return _values(part.kind, (*lead, *part.shape), rng)
        return {key: build(value) for key, value in part.items()}

    return build(layout)


def _values(kind, shape, rng):
    numbers = np.asarray(rng.integers(0, 12, shape) / 2)
    if kind in ("None", "scalar"):
        return None if kind == "None" else 1.5
    if kind == "longer":
        return rng.random((7, *shape[1:]))
    if kind == "nans":
        return np.where(numbers < 1, np.nan, numbers)
    if kind in ("list", "tuple"):
        return numbers.astype(int).tolist() if kind == "list" or not shape else tuple(numbers.tolist())
    if kind in TENSORS:
        tensor = torch.tensor(numbers).to(getattr(torch, kind.removeprefix("torch."), torch.float32))
        return list(tensor) if kind == "tensor list" and shape else tensor
    if kind in ("str", "str list"):
        words = np.array(["", "up", "down", "é"])[numbers.astype(int) % 4]
        return words if kind == "str" else words.tolist()
    if kind == "objects":
        return np.array([None, 1, 2.5, "x", True, float("nan")], object)[numbers.astype(int)]
    if kind == "ragged":
        return [np.arange(row + 1.0) for row in range(shape[0])] if shape else np.arange(2.0)
    if kind == "ragged lists":
        return [[1.5] * (row + 1) for row in range(shape[0])] if shape else [1, 2]
    return numbers.astype(kind)


def indices(rows):
    """Every kind of index, some of them out of range."""
    position = st.integers(-rows - 1, rows)
    bound = st.none() | position
    slices = st.builds(slice, bound, bound, st.sampled_from([None, None, 2, -1]))
    lists = st.lists(st.integers(-rows, max(rows - 1, 0)), max_size=4)
    masks = st.lists(st.booleans(), min_size=rows, max_size=rows)
    single = position | slices | st.just(...) | st.none()
    return st.one_of(
        single,
        position.map(np.int64),
        slices,
        lists,
        lists.map(lambda items: np.array(items, int)),
        lists.map(lambda items: np.array([items, items], int)),
        lists.filter(lambda items: len(items) != 1).map(lambda items: torch.tensor(items, dtype=torch.int64)),
        masks,
        masks.map(lambda items: np.array(items, bool)),
        st.tuples(single, single),
        st.just(1.5),
    )


def is_batch(value):
    return isinstance(value, Batch) or type(value).__module__ == "tianshou.data.batch"


def plain(value):
    """Built-in values that are equal only for the same types, dtypes, shapes and elements. NaN equals NaN."""
    if is_batch(value):
        return "Batch", {key: plain(item) for key, item in vars(value).items()}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.ndarray) and value.dtype == object:
        return "objects", value.shape, [plain(item) for item in value.ravel()]
    if isinstance(value, np.ndarray | torch.Tensor):
        return type(value).__name__, str(value.dtype), tuple(value.shape), repr(value.tolist())
    return type(value).__name__, repr(value)


class Raised(NamedTuple):
    kind: type
    text: str


def attempt(function, *arguments):
    """The result, or the built-in class of the error."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return function(*arguments)
        except Exception as error:
            return Raised(next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins"), str(error))
