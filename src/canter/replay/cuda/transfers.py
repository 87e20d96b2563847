"""Copies between the host and a device. They go through pinned memory, so that the host need not wait for them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from canter.replay.cuda.driver import Driver
from canter.replay.cuda.operators import tensor_on
from canter.replay.graph import View

ALIGNMENT = 512
"""That of PyTorch's own allocations on a GPU. Libraries choose their kernels by it."""
STAGING_BYTES = 1 << 23


def _rounded(nbytes: int) -> int:
    return (nbytes // ALIGNMENT + 1) * ALIGNMENT


class Parcel:
    """Buffers side by side, in pinned memory and again on the device, so that one copy carries them all."""

    def __init__(self, views: Sequence[View], driver: Driver) -> None:
        ends = list(itertools.accumulate((_rounded(view.buffer.nbytes) for view in views), initial=0))
        self.nbytes = ends[-1]
        self._host = driver.pinned(self.nbytes)
        self._device = torch.zeros(self.nbytes, dtype=torch.uint8, device=driver.device)
        spans = {view.buffer: slice(start, start + view.buffer.nbytes) for view, start in zip(views, ends)}
        self.storages = {buffer: self._device.untyped_storage()[span] for buffer, span in spans.items()}
        self.arrays = {
            view: tensor_on(self._host.untyped_storage()[spans[view.buffer]], view).numpy() for view in views
        }

    def upload(self) -> None:
        if self.nbytes:
            self._device.copy_(self._host, non_blocking=True)

    def download(self) -> None:
        self._host.copy_(self._device, non_blocking=True)


class Uploader:
    """For copies that are not the same each time."""

    def __init__(self, driver: Driver) -> None:
        self._driver, self._staging = driver, driver.pinned(STAGING_BYTES)
        self._bytes = self._staging.numpy()

    def send(self, pairs: Iterable[tuple[Tensor, np.ndarray]]) -> None:
        """Each pair is bytes on the device and their new values, which may be changed as soon as this returns."""
        used = len(self._bytes)
        for target, source in pairs:
            done = 0
            while done < len(source):
                if used == len(self._bytes):
                    self._driver.wait()  # for the copies that are still reading the staging memory
                    used = 0
                count = min(len(source) - done, len(self._bytes) - used)
                self._bytes[used : used + count] = source[done : done + count]
                target[done : done + count].copy_(self._staging[used : used + count], non_blocking=True)
                used, done = used + count, done + count
