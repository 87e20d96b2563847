"""Calls of one step for any number of agents, through a few programs."""

import bisect
from typing import Any

import numpy as np
import torch

from canter import replay
from canter.replay.step import CPU

SIZES = (1, 4, 16, 32, 64, 128, 256)
"""Below 16 rows, spare ones cost less than compiling another program does."""


class PaddedCalls:
    """`step(*constants, *arrays)`, where the arrays and the results have a row for each agent, or are None.

    Spare rows repeat the last one, so that they are as valid as it is.
    """

    def __init__(self, step: replay.Step, *constants: Any) -> None:
        self._step, self._constants = step, constants
        self._fillers: dict[int, np.ndarray | None] = {}

    def __call__(self, *arrays: Any, device: torch.device = CPU) -> Any:
        rows = len(arrays[0])
        if rows > SIZES[-1]:
            return self._in_parts(arrays, device)
        if rows not in self._fillers:
            size = SIZES[bisect.bisect_left(SIZES, rows)]
            self._fillers[rows] = None if size == rows else np.minimum(np.arange(size), rows - 1)
        if (index := self._fillers[rows]) is None:
            return self._step(*self._constants, *arrays, device=device)
        padded = [None if array is None else array.take(index, 0) for array in arrays]
        return [None if part is None else part[:rows] for part in self._step(*self._constants, *padded, device=device)]

    def _in_parts(self, arrays: tuple[Any, ...], device: torch.device) -> list[Any]:
        results = [
            self(*[None if array is None else array[first : first + SIZES[-1]] for array in arrays], device=device)
            for first in range(0, len(arrays[0]), SIZES[-1])
        ]
        return [None if parts[0] is None else np.concatenate(parts) for parts in zip(*results)]
