"""Long lists of like things as a few arrays. A history with a row for each step would otherwise be a node for each."""

from typing import Any

import numpy as np

Packed = dict[str, Any]
_DEEPEST = 3


def pack(items: list[Any], *, rows: bool, depth: int = 0) -> Packed | None:
    """None unless they are numbers of one type or, with `rows`, arrays, strings, dicts, tuples or lists of one form."""
    kinds = set(map(type, items))
    if len(kinds) != 1:
        return None
    (kind,) = kinds
    if kind in (float, int, bool) or issubclass(kind, np.number | np.bool_):
        array = np.array(items)
        is_exact = array.dtype == np.dtype(kind)  # unlike with integers that are too large
        return {"numbers": array, "is_numpy": issubclass(kind, np.generic)} if is_exact else None
    if not rows or depth >= _DEEPEST:
        return None
    if kind is str:
        words = {word: number for number, word in enumerate(dict.fromkeys(items))}
        return {"words": list(words), "order": np.array([words[word] for word in items])}
    if kind is np.ndarray:
        is_even = len({(item.shape, item.dtype) for item in items}) == 1 and not items[0].dtype.hasobject
        return {"arrays": np.stack(items)} if is_even else None
    if kind not in (dict, tuple, list) or len({tuple(item) if kind is dict else len(item) for item in items}) != 1:
        return None
    keys = list(items[0] if kind is dict else range(len(items[0])))
    if not 0 < len(keys) <= len(items) or any(type(key) not in (str, int) for key in keys):
        return None
    columns = [pack([item[key] for item in items], rows=True, depth=depth + 1) for key in keys]
    return None if None in columns else {"row": kind.__name__, "keys": keys, "columns": columns}


def unpack(packed: Packed) -> list[Any]:
    if "numbers" in packed:
        return list(packed["numbers"]) if packed["is_numpy"] else packed["numbers"].tolist()
    if "words" in packed:
        return [packed["words"][number] for number in packed["order"].tolist()]
    if "arrays" in packed:
        return [packed["arrays"][row, ...].copy() for row in range(len(packed["arrays"]))]
    rows = zip(*map(unpack, packed["columns"]))
    if packed["row"] == "dict":
        return [dict(zip(packed["keys"], row)) for row in rows]
    return list(rows) if packed["row"] == "tuple" else list(map(list, rows))
