"""Many info dicts as a few columns, since a file's JSON cannot hold a million small objects."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def to_columns(values: Sequence[Any], wrap: Callable[[list[Any]], Any] = list) -> list[Any]:
    """Groups of values that are alike, each as [where they are, how they are stored, the data].

    :param wrap: what to do to a list of values that no array can hold. `from_columns` takes the way back.
    """
    places = defaultdict(list)
    for place, value in enumerate(values):
        places[_likeness(value)].append(place)
    groups = []
    for (how, *form), where in places.items():
        alike = [values[place] for place in where]
        if how == "dicts":
            data: Any = [[key, to_columns([item[key] for item in alike], wrap)] for key in form]
        else:
            data = wrap(alike) if how == "items" else np.array(alike)
        groups.append([np.array(where), how, data])
    return groups


def _likeness(value: Any) -> tuple[Any, ...]:
    kind = type(value)
    if kind is dict:
        return "dicts", *value
    if kind in (bool, float) or (kind is int and value.bit_length() < 64) or (kind is str and "\0" not in value):
        return "python", kind
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        return "arrays" if kind is np.ndarray else "scalars", value.dtype, value.shape
    return ("items",)


def from_columns(groups: list[Any], unwrap: Callable[[Any], list[Any]] = list) -> list[Any]:
    values: list[Any] = [None] * sum(len(where) for where, _, _ in groups)
    for where, how, data in groups:
        if how == "dicts":
            columns = {key: from_columns(column, unwrap) for key, column in data}
            data = [{key: column[row] for key, column in columns.items()} for row in range(len(where))]
        elif how == "items":
            data = unwrap(data)
        elif how == "arrays":
            data = [data[row, ...] for row in range(len(where))]
        for place, value in zip(where.tolist(), data.tolist() if how == "python" else data, strict=True):
            values[place] = value
    return values
