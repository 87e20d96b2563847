"""Next observations that are read from the following row of the observations, wherever that is right."""

import numpy as np

from canter.data.replay.pool import Pool
from canter.data.replay.virtual import VirtualArray


class FollowingRows(VirtualArray):
    """The exceptions, such as an episode's last observation, are found by comparing bytes and are kept in the pool.

    :ivar slots: int32 [time, env]; 0 where the next observation is the following row's observation.
    """

    def __init__(self, observations: np.ndarray, pool: Pool, slots: np.ndarray) -> None:
        super().__init__(observations.shape, observations.dtype, pool, slots)
        self.observations = observations

    def _read(self, rows: np.ndarray, envs: np.ndarray) -> np.ndarray:
        found, slots = self.observations[(rows + 1) % len(self), envs], self.slots[rows, envs]
        apart = np.flatnonzero(slots)
        found[apart] = self.pool.items[slots[apart]].view(self.dtype).reshape(len(apart), *self.shape[2:])
        return found

    def write(self, row: int, values: np.ndarray) -> None:
        self._forget(row)
        self._keep_what_differs(row, values.tobytes(), self.observations[(row + 1) % len(self)].tobytes())

    def add(self, row: int, obs: np.ndarray, next_obs: np.ndarray, has_previous: bool) -> None:
        """Stores a step. The row after it loses its observation."""
        observations = self.observations
        promised = observations[row].tobytes()
        observations[row] = obs
        if has_previous and (present := observations[row].tobytes()) != promised:
            self._keep_what_differs(row - 1, promised, present)
        self._forget(row)
        observations[(row + 1) % len(observations)] = next_obs

    def _forget(self, row: int) -> None:
        if any(slots := self.slots[row].tolist()):
            self.pool.release(slots)
            self.slots[row] = 0

    def _keep_what_differs(self, row: int, wanted: bytes, following: bytes) -> None:
        width = self.pool.items.shape[1]
        for env, slot in enumerate(self.slots[row].tolist()):
            item = wanted[env * width : (env + 1) * width]
            if not slot and not following.startswith(item, env * width):
                self.slots[row, env] = self.pool.put(np.frombuffer(item, np.uint8))
