"""How batches get from a replay buffer to an update on a GPU. Both ways give the same batch for the same noise."""

from typing import Any

import torch
from torch import Tensor

from canter import replay
from canter.data.replay.mirror import Mirror, mirrored_bytes
from canter.data.samples import Transitions
from canter.replay.cuda.driver import driver_for
from canter.replay.current import current
from canter.training.engine import Engine

MOST_MIRRORED_BYTES = 1 << 30
SHARE_OF_FREE_MEMORY = 0.25
BYTES_PER_BATCH = 1 << 20
"""About what can be uploaded in the time that the host takes to gather a batch. An estimate."""


def _sample(sampler: Any, batch_size: int, state: Tensor) -> Transitions:
    return sampler.sample(state, batch_size)


class DeviceFeed:
    """Nothing tells of a write to a NumPy array, so a copy on the device is right only for as long as a seal lasts.

    At other times, and until the seal has lasted long enough to repay a new copy, the host gathers each batch.
    """

    def __init__(self, engine: Engine, sampler: Any, buffer: Any, device: torch.device) -> None:
        self.sampler, self.device, self._buffer, self._engine = sampler, device, buffer, engine
        engine.forget("sampling")  # whose programs would keep the old arrays alive
        self._bytes = mirrored_bytes(sampler) if replay.has_graphs(device) else None
        if self._bytes and self._bytes > min(
            MOST_MIRRORED_BYTES, SHARE_OF_FREE_MEMORY * driver_for(device).free_bytes()
        ):
            self._bytes = None
        self._mirror: Mirror | None = None
        self._seal: object | None = None
        self._batches, self._is_copied = 0, False

    def resident_sampler(self) -> Any:
        """For the next batch: a sampler on the device, whose data are up to date, or None if `sample` has to do."""
        if current.seal is None or self._bytes is None:
            return None
        if current.seal is not self._seal:
            self._seal, self._batches, self._is_copied = current.seal, 0, False
        buffer = self._buffer
        self._batches += 1
        if self._batches * BYTES_PER_BATCH < self._bytes * buffer.size() / buffer.buffer_size and not self._is_copied:
            return None
        if self._mirror is None:
            self._mirror = Mirror(self.sampler, buffer.buffer_size, driver_for(self.device))
        self._mirror.copy_new(buffer) if self._is_copied else self._mirror.copy_all(buffer)
        self._is_copied = True
        return self._mirror.sampler

    def sample(self, batch_size: int) -> Transitions:
        """Of arrays, which the update takes through its pinned memory."""
        gather = self._engine.step("sampling", _sample, noise=self._engine.noise)
        return gather(self.sampler, batch_size, self._buffer.sampler_state())
