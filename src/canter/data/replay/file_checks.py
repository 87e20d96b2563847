"""That a buffer's file is in order and within the limits, before any work is done on its arrays.

The rows that a file leaves out take no memory until they are touched, so a small one can claim arrays of any size.
"""

import operator
from collections.abc import Iterable
from numbers import Integral
from typing import Any

import numpy as np

from canter.replay.tree import leaves_of
from canter.store.archive import Archive
from canter.store.decode import checked
from canter.store.limits import FREE_ROOM, MAX_ENVS, MAX_STEPS, Allowance, check_count

_SLOT_BYTES = 48  # in a pool's lists


def bytes_when_empty(steps: int, prioritized: bool, has_infos: bool) -> int:
    """What a replay buffer takes from the start: the tree of least priorities, and a reference for each info."""
    return (16 << (steps - 1).bit_length()) * prioritized + 8 * steps * has_infos


def filled_rows(state: dict[str, Any]) -> int:
    """Where each observation is stored once, the last one is in the row after the last step."""
    return state["buffer_size"] if state["full"] else state["pos"] + bool(state.get("optimize_memory_usage"))


def check_saved(state: dict[str, Any], by_row: Iterable[str], archive: Archive) -> None:
    """:param by_row: the names of the arrays that have a row for each time step."""
    size, n_envs, pos = (operator.index(state[name]) for name in ("buffer_size", "n_envs", "pos"))
    if not (size > 0 and n_envs > 0 and 0 <= pos <= size):
        raise ValueError(f"its position, {pos}, is not in a buffer of {size} rows for {n_envs} environments")
    if not archive.trust:
        check_count("n_envs", n_envs, MAX_ENVS)
        check_count("buffer_size", size * n_envs, max(MAX_STEPS, archive.size))
    room, rows, priorities = archive.allowance(FREE_ROOM), min(filled_rows(state), size), state.get("_priority_trees")
    room.spend(bytes_when_empty(size * n_envs, priorities is not None, ":infos" in state), "its buffer_size")

    for name in by_row:
        for array in leaves_of(state.get(name)):
            if isinstance(array, np.ndarray):
                _spend_on_rows(room, array, rows)
    for entry in state.get(":shared", ()):
        _check_shared(entry, (size, n_envs), rows, room)
    if priorities is not None:
        _require(priorities["leaves"], "priorities", "f", (size * n_envs,))
        _spend_on_rows(room, priorities["leaves"], rows * n_envs)
        filled, highest = priorities["leaves"][: rows * n_envs], checked(priorities["highest"], float)
        if not (np.all(filled >= 0) and np.isfinite(filled.sum()) and 0 < highest < np.inf):
            raise ValueError("a priority is negative or not finite")
    if ":infos" in state:
        _check_columns(state[":infos"])
    if "_current_ep_start" in state and "ep_length" in by_row:
        _check_episodes(state, (size, n_envs), rows)


def _spend_on_rows(room: Allowance, array: np.ndarray, rows: int) -> None:
    room.spend(array[:rows].nbytes, "the rows that it claims to hold")


def _require(array: Any, what: str, kinds: str, shape: tuple[int, ...]) -> None:
    if not (isinstance(array, np.ndarray) and array.dtype.kind in kinds and array.shape == shape):
        found = f"{array.dtype} of the shape {array.shape}" if isinstance(array, np.ndarray) else "not an array"
        raise ValueError(f"its {what} are {found}")


def _check_shared(entry: dict[str, Any], steps: tuple[int, int], rows: int, room: Allowance) -> None:
    pool, stack = entry["pool"], [checked(part, Integral) for part in checked(entry["stack"] or [], list)]
    checked(entry["leaf"], int)
    if not (isinstance(pool, np.ndarray) and pool.ndim == 2 and pool.dtype == np.uint8):
        raise ValueError("its frames are not rows of bytes")
    for table in checked(entry["slots"], list):
        _require(table, "slots", "i", (*steps, *stack[:1]))
        _spend_on_rows(room, table, rows)
        room.spend(int(table[:rows].max(initial=0)) * max(pool.shape[1], _SLOT_BYTES) // len(entry["slots"]), "frames")


def _check_columns(groups: Any) -> None:
    """What `infos.to_columns` gave."""
    for where, how, data in checked(groups, list):
        _require(where, "infos' places", "i", (len(where),))
        if how == "dicts":
            for _, column in checked(data, list):
                _check_columns(column)
        elif how == "python":
            _require(data, "infos", "bifU", where.shape)


def _check_episodes(state: dict[str, Any], steps: tuple[int, int], rows: int) -> None:
    _require(state["_current_ep_start"], "episodes in progress", "iu", steps[1:])
    for name in ("ep_start", "ep_length", "_current_ep_start"):
        values = state[name] if name == "_current_ep_start" else state[name][:rows]
        if values.size and not 0 <= values.min() <= values.max() <= steps[0]:
            raise ValueError(f"its {name} is not within the buffer")
