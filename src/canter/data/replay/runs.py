"""Writing many consecutive steps at once, into a buffer of one column with plain arrays."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.reader import ARRAYS, MASKS
from canter.data.replay.windows import MEMORIES
from canter.replay.tree import leaves_of, map_leaves


def add_run(buffer: ReplayBuffer, steps: Mapping[str, Any]) -> None:
    """Stores steps that each lead to the next, unless they say otherwise. Nothing will follow on from the last.

    :param steps: by the name of each of the buffer's arrays, its rows without the env axis, nested like the array.
    """
    count, size, first = len(steps["rewards"]), buffer.buffer_size, buffer.pos
    kept = min(count, size)
    rows: Any = slice(first, first + kept) if first + kept <= size else np.arange(first, first + kept) % size
    for name, given in steps.items():
        for array, values in zip(leaves_of(getattr(buffer, name)), leaves_of(given), strict=True):
            array[rows, 0] = values[count - kept :]
    buffer._added += count
    buffer.pos, buffer.full = (first + kept) % size, buffer.full or first + kept >= size
    if kept and not buffer.dones[buffer.pos - 1, 0]:
        buffer.timeouts[buffer.pos - 1, 0] = 1


def latest_observations(buffer: ReplayBuffer, rows: int) -> Any:
    """A copy of those of the last `rows` steps of every environment, [step, ...]."""
    places = np.arange(buffer.pos - min(rows, buffer.size()), buffer.pos) % buffer.buffer_size
    return map_leaves(lambda array: array[places].reshape(-1, *array.shape[2:]), buffer.observations)


def stored_run(buffer: ReplayBuffer) -> dict[str, Any]:
    """A copy of all its steps from the oldest on, as `add_run` takes them."""
    rows = np.arange(buffer.pos - buffer.size(), buffer.pos) % buffer.buffer_size
    names = [name for name in (*ARRAYS, *MASKS, MEMORIES) if getattr(buffer, name, None) is not None]
    return {name: map_leaves(lambda array: array[rows, 0], getattr(buffer, name)) for name in names}
