"""The way from a collector to each kind of buffer."""

from typing import Any, Protocol

from canter.data.collecting.dealer import Dealer
from canter.data.collecting.step import Step
from canter.data.collecting.vector_buffer import VectorReplayBuffer
from canter.envs.masks import FINAL_MASK
from canter.envs.spaces import check_for_correct_spaces

_OF_THE_VEC_ENV = ("terminal_observation", "TimeLimit.truncated", FINAL_MASK)
_REPLAY_SURFACE = ("add", "reset", "n_envs", "pos", "full", "observation_space", "action_space")


class Store(Protocol):
    """`begin` and `flush` enclose the steps of each call of `collect`."""

    buffer: Any
    keeps_masks: bool
    n_waiting: int

    def begin(self) -> None: ...

    def add(self, step: Step) -> None: ...

    def flush(self) -> None: ...

    def end_episodes(self) -> None:
        """The environments have been reset, so no step will follow on from the latest ones."""

    def clear(self) -> None: ...


class VectorStore:
    """:param hides: keys of the infos that the environment itself did not put there."""

    n_waiting = 0

    def __init__(self, buffer: VectorReplayBuffer, env: Any, use_masking: bool, hides: tuple[str, ...]) -> None:
        self._latest: dict[int, Step] | None = {} if buffer.maxsize == buffer.buffer_num else None
        """With room for one step of each environment, as by default, only the last is worth writing."""
        buffer._prepare(env, use_masking and self._latest is None)
        self.buffer, self.keeps_masks = buffer, buffer.buffers[0].masked
        self._hidden_keys = _OF_THE_VEC_ENV + hides
        self._left_at: list[int] | None = None

    def begin(self) -> None:
        if self._left_at != [ring._added for ring in self.buffer.buffers]:
            self.end_episodes()

    def add(self, step: Step) -> None:
        for env in step.envs:
            if self._latest is None:
                self.buffer._write(step, env, self._hidden_keys)
            else:
                self._latest[env] = step

    def flush(self) -> None:
        while self._latest:
            env, step = self._latest.popitem()
            self.buffer._write(step, env, self._hidden_keys)
        self._left_at = [ring._added for ring in self.buffer.buffers]

    def end_episodes(self) -> None:
        for ring in self.buffer.buffers:
            ring.end_episodes()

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
