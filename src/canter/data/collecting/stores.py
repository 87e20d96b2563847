"""The way from a collector to each kind of buffer."""

from typing import Any, Protocol

from canter.data.collecting.dealer import Dealer
from canter.data.collecting.step import Step
from canter.data.collecting.vector_buffer import VectorReplayBuffer
from canter.envs.masks import FINAL_MASK
from canter.envs.spaces import check_for_correct_spaces
from canter.envs.stepping import ObservationBuffer

_MOST_SAVED_UP, _MOST_BYTES = 256, 1 << 20
_OF_THE_VEC_ENV = ("terminal_observation", "TimeLimit.truncated", FINAL_MASK)
_REPLAY_SURFACE = ("add", "reset", "n_envs", "pos", "full", "observation_space", "action_space")


class Store(Protocol):
    """`begin` and `flush` enclose the steps of each call of `collect`."""

    buffer: Any
    keeps_masks: bool
    n_waiting: int

    @property
    def is_stock(self) -> bool:
        """Whether storing runs none of the user's code."""

    def begin(self) -> None: ...

    def add(self, step: Step) -> None: ...

    def flush(self) -> None: ...

    def end_episodes(self) -> None:
        """The environments have been reset, so no step will follow on from the latest ones."""

    def clear(self) -> None: ...


class VectorStore:
    """Saves steps up, since writing many at once takes a fraction of the time.

    :param hides: keys of the infos that the environment itself did not put there.
    """

    n_waiting, is_stock = 0, True

    def __init__(self, buffer: VectorReplayBuffer, env: Any, use_masking: bool, hides: tuple[str, ...]) -> None:
        self._keeps_one = buffer.maxsize == buffer.buffer_num
        buffer._prepare(env, use_masking and not self._keeps_one)
        self.buffer, self.keeps_masks = buffer, buffer._arrays.masked
        self._hidden_keys = _OF_THE_VEC_ENV + hides
        self._steps: list[Step] = []
        self._most = min(_MOST_SAVED_UP, _MOST_BYTES // ObservationBuffer.size(env.observation_space, env.num_envs))
        self._token = object()

    def begin(self) -> None:
        if self.buffer._writer is not self._token:
            self.end_episodes()
            self.buffer._writer = self._token

    def add(self, step: Step) -> None:
        if self._keeps_one and self._steps and self._steps[-1].envs == step.envs:
            self._steps.pop()  # which this one would overwrite
        elif len(self._steps) > self._most:
            self.flush()
        self._steps.append(step)

    def flush(self) -> None:
        steps, self._steps = self._steps, []
        if steps:
            self.buffer._write(steps, self._hidden_keys)

    def end_episodes(self) -> None:
        self.buffer._end_episodes()

    def clear(self) -> None:
        self.buffer.reset()


def store_for(buffer: Any, env: Any, use_masking: bool, hides: tuple[str, ...]) -> Store:
    if isinstance(buffer, VectorReplayBuffer):
        return VectorStore(buffer, env, use_masking, hides)
    if not all(hasattr(buffer, name) for name in _REPLAY_SURFACE):
        raise TypeError(
            "buffer must be None, canter.data.VectorReplayBuffer, or a model's replay or rollout buffer, "
            f"not a {type(buffer).__module__}.{type(buffer).__name__}."
        )
    check_for_correct_spaces(env, buffer.observation_space, buffer.action_space)
    return Dealer(buffer, env.num_envs)
