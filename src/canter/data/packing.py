"""Filling a rollout buffer while nobody can look at it. Joining a step's bytes is far quicker than six assignments."""

import operator
from typing import Any

import numpy as np

from canter.data.buffers import overridden
from canter.data.rollout import RolloutBuffer

_MOST_BYTES = 1 << 22
_columns_of = operator.attrgetter("observations", "actions", "rewards", "episode_starts", "values", "log_probs")


def can_pack(buffer: Any) -> bool:
    """Whether its `add` is `RolloutBuffer`'s, and its observations are one array that is small enough to hold twice."""
    rows = vars(buffer).get("observations")
    is_plain = not overridden(buffer, "add") and type(buffer).add is RolloutBuffer.add
    return is_plain and type(rows) is np.ndarray and rows.nbytes <= _MOST_BYTES


class Packer:
    """`add` is the buffer's, but the steps reach its arrays only at `flush`. Those must keep their shapes."""

    def __init__(self, buffer: RolloutBuffer) -> None:
        self._buffer = buffer
        self._steps: list[bytes] = []
        self._dtypes: tuple[np.dtype, ...] = ()
        self._layout = np.dtype([])
        """Of one of `_steps`: a field for each column, with the dtype that was given and the shape of a row."""

    def add(self, obs: Any, action: Any, reward: Any, start: Any, value: Any, log_prob: Any) -> None:
        buffer = self._buffer
        try:
            dtypes = obs.dtype, action.dtype, reward.dtype, start.dtype, value.dtype, log_prob.dtype
            step = b"".join((obs, action, reward, start, value, log_prob))
        except (AttributeError, TypeError):  # something is not an array, or is not contiguous
            dtypes, step = self._dtypes, b""  # type: ignore[assignment]
        if dtypes != self._dtypes:
            self._lay_out(dtypes)
        if 0 < len(step) == self._layout.itemsize and buffer.pos < buffer.buffer_size:
            buffer.pos += 1
            self._steps.append(step)
        else:
            self.flush()
            buffer.add(obs, action, reward, start, value, log_prob)

    def _lay_out(self, dtypes: tuple[np.dtype, ...]) -> None:
        self.flush()
        fields = [("", dtype, column.shape[1:]) for dtype, column in zip(dtypes, _columns_of(self._buffer))]
        self._dtypes, self._layout = dtypes, np.dtype(fields if all(dtype.kind in "biuf" for dtype in dtypes) else [])

    def flush(self) -> None:
        if not self._steps:
            return
        buffer, steps = self._buffer, np.frombuffer(b"".join(self._steps), self._layout)
        rows, self._steps = slice(buffer.pos - len(steps), buffer.pos), []
        for column, field in zip(_columns_of(buffer), self._layout.names or ()):
            column[rows] = steps[field]
        buffer.full = buffer.pos == buffer.buffer_size
