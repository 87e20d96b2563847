"""The rollout buffer of recurrent policies, whose minibatches are sequences of one length."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.data.buffers import built_in
from canter.data.rollout import DictRolloutBuffer, RolloutBuffer, as_array
from canter.data.samples import MaskedSequenceSamples, RecurrentRolloutBufferSamples
from canter.nets.recurrent import RNNStates
from canter.replay.tree import map_leaves

_STATES = RNNStates(("hidden_states_pi", "cell_states_pi"), ("hidden_states_vf", "cell_states_vf"))


@built_in
class RecurrentRolloutBuffer(RolloutBuffer):
    """Keeps the policy's states before each step too: `hidden_states_pi`, `cell_states_pi` and the same for `vf`.

    Each environment's steps are cut into the fewest equal sequences of at most `batch_size`; if they do not divide
    evenly, neighbours overlap by a step. A minibatch is as many shuffled sequences as fit in `batch_size`.

    :param hidden_state_shape: [time, layers, env, hidden]. The arrays follow what `add` is given, should that differ.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        hidden_state_shape: tuple[int, int, int, int],
        device: torch.device | str = "auto",
        gae_lambda: float = 1,
        gamma: float = 0.99,
        n_envs: int = 1,
    ) -> None:
        self.hidden_state_shape = hidden_state_shape
        self._length, self._parts = buffer_size, 2
        super().__init__(buffer_size, observation_space, action_space, device, gae_lambda, gamma, n_envs)

    def reset(self) -> None:
        super().reset()
        _, layers, _, hidden = self.hidden_state_shape
        for name in (*_STATES.pi, *_STATES.vf):
            setattr(self, name, np.zeros((self.buffer_size, layers, self.n_envs, hidden), np.float32))

    def add(self, *args: Any, lstm_states: RNNStates, **kwargs: Any) -> None:  # type: ignore[override]
        """`RolloutBuffer.add`, with the states from which the policy acted."""
        arrays, self._parts = vars(self), len(lstm_states[0])
        for names, state in zip(_STATES, lstm_states):
            for name, part in zip(names, state):
                if self.pos == 0 and arrays[name].shape[1:] != part.shape:
                    arrays[name] = np.zeros((self.buffer_size, *part.shape), np.float32)
                arrays[name][self.pos] = as_array(part)
        super().add(*args, **kwargs)

    def in_units(self, batch_size: int | None) -> tuple[Any, int]:
        """The arrays are [sequence, time, ...], and the states [sequence, layers, hidden]."""
        steps, most = self.buffer_size, batch_size or self.buffer_size * self.n_envs
        self._length = _divided(steps, _divided(steps, most))
        rollout = self.flattened()
        return rollout, min(most // self._length, len(rollout.returns))

    def _columns(self) -> Any:
        steps, length, rows = self.buffer_size, self._length, super()._columns()
        count = _divided(steps, length)
        firsts = np.arange(count) * (steps - length) // max(count - 1, 1)

        def cut(column: np.ndarray) -> np.ndarray:
            if steps % length == 0:
                return column.reshape(-1, length, *column.shape[1:])
            return column[np.add.outer(np.add.outer(np.arange(self.n_envs) * steps, firsts).ravel(), np.arange(length))]

        def at_firsts(name: str) -> np.ndarray:
            part = getattr(self, name)
            return part[firsts].transpose(2, 0, 1, 3).reshape(-1, part.shape[1], part.shape[3])

        rows, starts = map_leaves(cut, rows), cut(self.episode_starts.T.ravel())
        states = RNNStates(*[tuple(map(at_firsts, names[: self._parts])) for names in _STATES])
        kind = RecurrentRolloutBufferSamples if self.action_masks is None else MaskedSequenceSamples
        return kind._make((*rows[:6], states, starts, np.ones_like(starts), *rows[6:]))


def _divided(whole: int, by: int) -> int:
    """Rounded up."""
    return -(-whole // by)


class RecurrentDictRolloutBuffer(RecurrentRolloutBuffer, DictRolloutBuffer):
    """`RecurrentRolloutBuffer` for Dict observations alone."""
