"""A copy of a replay buffer on a GPU. The NumPy arrays stay the originals, so what the user reads is always right."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from canter.data.replay.buffer import ReplayBuffer
from canter.replay.cuda.driver import Driver
from canter.replay.cuda.transfers import Uploader
from canter.replay.tree import leaves_of, map_leaves


def _with_tensors(change: Callable[[Tensor], Tensor], part: Any) -> Any:
    if dataclasses.is_dataclass(part):
        fields = map_leaves(lambda leaf: _with_tensors(change, leaf), vars(part))
        return dataclasses.replace(part, **fields)  # type: ignore[type-var]
    return change(part) if isinstance(part, Tensor) else part


def _parts(part: Any) -> Iterator[Any]:
    yield part
    for leaf in leaves_of(vars(part)) if dataclasses.is_dataclass(part) else ():
        yield from _parts(leaf)


def mirrored_bytes(sampler: Any) -> int | None:
    """None unless `add` changes only whole rows, and sampling only copies, which gives the same bits anywhere."""
    parts = list(_parts(sampler))
    if any(getattr(part, name, None) is not None for part in parts for name in ("trees", "slots", "n_steps")):
        return None
    return sum(part.nbytes for part in parts if isinstance(part, Tensor))


class Mirror:
    """:ivar sampler: the buffer's own, on the copies."""

    def __init__(self, sampler: Any, rows: int, driver: Driver) -> None:
        self._rows, self._uploader = rows, Uploader(driver)
        self._columns: list[tuple[Tensor, np.ndarray]] = []
        self._added = self._pos = 0

        def copy_of(original: Tensor) -> Tensor:
            copy = torch.zeros(original.shape, dtype=original.dtype, device=driver.device)
            self._columns.append((copy.view(-1).view(torch.uint8), original.view(-1).view(torch.uint8).numpy()))
            return copy

        with torch.inference_mode(False):
            self.sampler = _with_tensors(copy_of, sampler)

    def copy_all(self, buffer: ReplayBuffer) -> None:
        self._send(buffer, [(0, buffer.size())])

    def copy_new(self, buffer: ReplayBuffer) -> None:
        """What `add` has written since the last copy, and the row before, in which an episode may have been ended."""
        if count := max(buffer._added - self._added, (buffer.pos - self._pos) % self._rows):
            first = (self._pos - 1) % self._rows
            end = first + min(count + 1, self._rows)
            self._send(buffer, [(first, min(end, self._rows)), (0, end - self._rows)])

    def _send(self, buffer: ReplayBuffer, spans: list[tuple[int, int]]) -> None:
        pairs = []
        for copy, original in self._columns:
            width = len(original) // self._rows
            pairs += [(copy[a * width : b * width], original[a * width : b * width]) for a, b in spans if a < b]
        self._uploader.send(pairs)
        self._added, self._pos = buffer._added, buffer.pos
