"""A replay buffer for networks with a memory, which learn on windows of steps from stored states."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from canter import replay
from canter.data.buffers import built_in
from canter.data.memory import allocating, reserve
from canter.data.replay.buffer import ReplayBuffer
from canter.data.replay.columns import flat_tensor, wrapped
from canter.data.replay.sampler import COUNT, END, FIRST, Sampler
from canter.data.samples import Transitions

MEMORIES = "policy_memories"
"""The name of the array that this buffer adds."""


class Windows(NamedTuple):
    """What such a buffer's batches have in place of observations. The steps of one window are together."""

    observations: Any
    """[window * time, ...]."""
    memories: Tensor
    """[window, time, memory_size]: what each step was decided from."""
    restarts: Tensor
    """bool [window, time, 1]: the step does not follow the one before it, so a network takes up its stored memory."""
    following: Any = None
    """In `next_observations`, where each step led. That is seen with the memory which the step has left."""


def _in_windows(batch: Transitions, memories: Tensor, restarts: Tensor) -> Transitions:
    seen = Windows(batch.observations, memories, restarts)
    return batch._replace(observations=seen, next_observations=seen._replace(following=batch.next_observations))


@dataclass(frozen=True, eq=False)
class WindowSampler:
    """A window begins anywhere, and runs on through its column from one episode into the next, and round the ring.

    So every step is as likely as any other, and no row of a batch is padding.
    """

    steps: Sampler
    memories: Tensor
    length: int

    def places(self, state: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The indices of the steps of a window for each of `uniforms`, and their `Windows.memories` and `restarts`."""
        steps, count, width = self.steps, state[COUNT].long(), self.steps.n_envs
        lags = torch.arange(self.length, device=state.device)
        offsets = ((uniforms * state[COUNT]).long()[:, None] + lags * width) % count
        indices = wrapped(offsets + state[FIRST].long(), steps.size)
        before = wrapped(indices + steps.size - width, steps.size).flatten()
        was_last = (steps.dones.index_select(0, before) != 0) | (steps.timeouts.index_select(0, before) != 0)
        is_oldest = (offsets < width) | ((indices >= state[END].long()) & (indices < state[END].long() + width))
        restarts = (lags == 0) | is_oldest | was_last.view(indices.shape)
        memories = self.memories.index_select(0, indices.flatten()).view(*indices.shape, -1)
        return indices.flatten(), memories, restarts[..., None]

    def count(self, batch_size: int) -> int:
        if batch_size < self.length:
            raise ValueError(f"A batch_size of {batch_size} is too small for a sequence_length of {self.length}.")
        return batch_size // self.length

    def sample(self, state: Tensor, batch_size: int) -> Transitions:
        replay.require(state[COUNT] > 0, ValueError, "The replay buffer has nothing to sample yet.")
        indices, memories, restarts = self.places(state, replay.draw("uniform", (self.count(batch_size),), like=state))
        return _in_windows(self.steps.gather(indices, None), memories, restarts)


@built_in
class WindowReplayBuffer(ReplayBuffer):
    """`ReplayBuffer` whose batches are as many whole `Windows` as fit in the batch size.

    :param memory_size: the width of what is stored with each step. A model passes its policy's.
    :param sequence_length: the steps of a window, and so how far back gradients reach.
    """

    def __init__(self, *args: Any, memory_size: int, sequence_length: int = 64, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.memory_size, self.sequence_length = memory_size, sequence_length
        self._check_options()
        self._make_room()

    def _make_room(self) -> None:
        needed = 4 * self.buffer_size * self.n_envs * self.memory_size
        with allocating("the replay buffer's memories", needed, "Lower buffer_size or memory_size"):
            self.policy_memories = reserve((self.buffer_size, self.n_envs, self.memory_size), np.float32)

    def _check_options(self) -> None:
        if self.prioritized or self._steps_ahead() > 1:
            raise ValueError("A policy with memory learns from whole windows: it cannot use priorities or n_steps.")
        if not (isinstance(self.sequence_length, int | np.integer) and self.sequence_length >= 1):
            raise ValueError(f"sequence_length must be a whole number of at least 1, not {self.sequence_length!r}.")

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        *,
        memories: np.ndarray | None = None,
        **masks: Any,
    ) -> None:
        """:param memories: [env, memory_size], from before the step."""
        if memories is None:
            raise ValueError(
                "This replay buffer needs the memories that each step was decided from. `model.learn` stores them, "
                "and a Collector does not."
            )
        row = self.pos
        super().add(obs, next_obs, action, reward, done, infos, **masks)
        self.policy_memories[row] = memories

    def _carry_over(self, old: Any, rows: np.ndarray, envs: np.ndarray) -> None:
        self._make_room()
        self.policy_memories[: len(rows)] = old.policy_memories[rows, envs]

    def _window_sampler(self) -> WindowSampler:
        self._check_options()
        reader, key = self._current_reader(), (id(self.policy_memories), self.sequence_length)
        if reader.derived is None or reader.derived[0] != key:
            memories = flat_tensor(self.policy_memories)  # which keeps the array, and so its id, from being reused
            reader.derived = key, WindowSampler(reader.sampler, memories, int(self.sequence_length))
        return reader.derived[1]

    def sampler(self) -> Any:
        plain = super().sampler()
        return plain if isinstance(plain, str) else self._window_sampler()

    def sample(self, batch_size: int, env: Any = None) -> Transitions:
        if not self.can_sample():
            raise ValueError("The replay buffer has nothing to sample yet.")
        sampler = self._window_sampler()
        given = self.sampler_state(), self._generator.random(sampler.count(batch_size))
        indices, *recalled = sampler.places(*map(torch.from_numpy, given))
        batch = self._finished(self._gathered(*np.divmod(indices.numpy(), self.n_envs), env), env)
        return _in_windows(Transitions(*batch), *[part.to(self.device) for part in recalled])
