"""Tianshou's view of experience: a ring for each environment, read back as a `Batch`."""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.collecting.dealer import Dealer
from canter.data.collecting.step import Step, Transition, mask_arguments
from canter.data.replay import ReplayBuffer
from canter.envs.spaces import check_for_correct_spaces
from canter.envs.structure import children, is_nested, leaf_at, map_space
from canter.nets.actions import fit_to_space

KEYS = ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next", "info", "policy")
_MEMORY = ("hidden", "cell")


class VectorReplayBuffer:
    """Keeps the latest steps of each environment apart, however unevenly they come. A `Collector` fills it.

    Environment i has the indices from `i * ceil(total_size / buffer_num)` on. `obs`, `act`, `rew`, `terminated`,
    `truncated`, `done`, `obs_next`, `info` and `policy` are copies with a row for every index, written or not.

    :ivar buffers: a `ReplayBuffer` for each environment, once a collector has told the spaces.
    :ivar shared: after `move_into`, the one buffer that holds all the steps, with a column for each environment.
    """

    def __init__(self, total_size: int, buffer_num: int) -> None:
        if not (total_size >= 1 and buffer_num >= 1 and buffer_num == int(buffer_num)):
            raise ValueError(f"total_size and buffer_num must be at least 1, not {total_size} and {buffer_num}.")
        self.buffer_num = int(buffer_num)
        self._size = math.ceil(total_size / buffer_num)
        self.maxsize = self._size * self.buffer_num
        self.buffers: list[ReplayBuffer] = []
        self.shared: ReplayBuffer | None = None
        self._notes: dict[str, dict[int, dict[str, Any]]] = {"info": {}, "policy": {}}

    # Writing

    def _prepare(self, env: Any, masked: bool) -> None:
        if self.buffer_num < env.num_envs:
            raise ValueError(f"The buffer has buffer_num={self.buffer_num}, too few for {env.num_envs} environments.")
        if self.buffers:
            check_for_correct_spaces(env, self.buffers[0].observation_space, self.buffers[0].action_space)
            return
        both, masked = (env.observation_space, env.action_space), masked and not is_nested(env.action_space)
        self.buffers = [ReplayBuffer(self._size, *both, "cpu", masked=masked) for _ in range(self.buffer_num)]

    def _write(self, step: Step, env: int, hidden_keys: tuple[str, ...]) -> None:
        ring, rows, info = self.buffers[env], slice(env, env + 1), step.infos[env]
        index = env * self._size + ring.pos
        seen = [map_space(lambda _, of: of[rows], ring.observation_space, obs) for obs in (step.obs, step.next_obs)]
        masks = {} if step.masks is None else mask_arguments(step.masks[rows], step.next_masks[rows])  # type: ignore[index]
        ring.add(*seen, step.actions[rows], step.rewards[rows], step.dones[rows], [info], **masks)
        self._notes["info"][index] = {key: info[key] for key in info if key not in hidden_keys} | {"env_id": env}
        if step.memory is None:
            self._notes["policy"].pop(index, None)
        else:
            state = {name: part[:, env].copy() for name, part in zip(_MEMORY, step.memory)}
            self._notes["policy"][index] = {"hidden_state": state}

    def reset(self, keep_statistics: bool = False) -> None:
        """Forgets every step. The returns of episodes in progress are the collector's, so there is nothing to keep."""
        for ring in self.buffers:
            ring.reset()

    # Reading

    def __len__(self) -> int:
        return int(self._sizes().sum())

    def _sizes(self) -> np.ndarray:
        return np.array([ring._drawable_rows()[1] for ring in self.buffers], np.int64)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(total_size={self.maxsize}, buffer_num={self.buffer_num}) of {len(self)} steps"

    def __getattr__(self, key: str) -> Any:
        if key not in KEYS or not vars(self).get("buffers"):
            reason = ", since no collector has been given it" if key in KEYS else ""
            raise AttributeError(f"This {type(self).__name__} has no {key!r}{reason}.")
        column = self._column(key, np.arange(self.maxsize))
        if isinstance(column, np.ndarray):
            column.flags.writeable = False  # an assignment would not reach the buffer
        return column

    def __getitem__(self, index: Any) -> Batch:
        """The steps at an index or at several. A slice is of the stored steps, in the order of `sample_indices(0)`."""
        indices = self.sample_indices(0)[index] if isinstance(index, slice) else self._checked(index)
        if not self.buffers:
            return Batch()
        return Batch({key: self._column(key, indices) for key in KEYS})

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, self.sample_indices(0))

    def _checked(self, index: Any) -> np.ndarray:
        indices = np.asarray(index)
        if indices.dtype == bool and indices.shape == (self.maxsize,):
            return np.flatnonzero(indices)
        if indices.size and (
            indices.dtype.kind not in "iu" or indices.min() < -self.maxsize or indices.max() >= self.maxsize
        ):
            raise IndexError(f"An index of this buffer is a whole number below {self.maxsize}, unlike {index!r}.")
        return indices.astype(np.int64) % self.maxsize

    def _gather(self, indices: np.ndarray, array_of: Callable[[ReplayBuffer], np.ndarray]) -> np.ndarray:
        envs, rows = np.divmod(indices.ravel(), self._size)
        first = array_of(self.buffers[0])
        found = np.empty((len(rows), *first.shape[2:]), first.dtype)
        for env in np.unique(envs).tolist():
            found[envs == env] = array_of(self.buffers[env])[rows[envs == env], self._column_of(env)]
        return found.reshape(indices.shape + first.shape[2:])

    def _column_of(self, env: int) -> int:
        return 0 if self.shared is None else env

    def _flag(self, name: str, indices: np.ndarray) -> Any:
        return self._gather(indices, lambda ring: getattr(ring, name)) != 0

    def _column(self, key: str, indices: np.ndarray) -> Any:
        ring = self.buffers[0]
        if key in ("obs", "obs_next"):
            return self._observations(indices, "observations" if key == "obs" else "next_observations", ())
        if key in self._notes:
            notes = [self._notes[key].get(index, {}) for index in indices.ravel().tolist()]
            return Batch(notes)[np.arange(indices.size).reshape(indices.shape)[()]] if any(notes) else Batch()
        if key == "rew":
            return self._gather(indices, lambda ring: ring.rewards).astype(np.float64)[()]
        if key != "act":
            done, timed_out = self._flag("dones", indices), self._flag("timeouts", indices)
            return {"done": done, "terminated": done & ~timed_out, "truncated": done & timed_out}[key]
        actions, space = self._gather(indices, lambda ring: ring.actions), ring.action_space
        if not is_nested(space):
            return actions.reshape(indices.shape + (space.shape or ()))[()]
        parts = fit_to_space(actions.reshape(indices.size, ring.action_dim), space)
        return _named(space, map_space(lambda leaf, part: part.reshape(indices.shape + leaf.shape)[()], space, parts))

    def _observations(self, indices: np.ndarray, name: str, path: tuple[Any, ...]) -> Any:
        space = leaf_at(self.buffers[0].observation_space, path)
        if is_nested(space):
            return Batch({str(key): self._observations(indices, name, (*path, key)) for key, _ in children(space)})
        found = self._gather(indices, lambda ring: leaf_at(getattr(ring, name), path))
        return found.reshape(indices.shape + space.shape)[()]

    def _stored(self, env: int) -> np.ndarray:
        """The indices of an environment's steps, oldest first."""
        ring = self.buffers[env]
        return env * self._size + np.arange(ring.pos - ring._drawable_rows()[1], ring.pos) % self._size

    def sample_indices(self, batch_size: int | None) -> np.ndarray:
        """Drawn uniformly, with replacement. For 0 or None, every step: env by env, and oldest first."""
        if not batch_size:
            return np.concatenate([np.zeros(0, np.int64), *map(self._stored, range(len(self.buffers)))])
        if batch_size < 0 or not len(self):
            raise ValueError(f"Cannot sample {batch_size} steps from a buffer that holds {len(self)}.")
        sizes, newest = self._sizes(), self._newest()
        ends, drawn = sizes.cumsum(), np.random.randint(sizes.sum(), size=batch_size)
        envs = ends.searchsorted(drawn, side="right")
        return envs * self._size + (newest[envs] - (ends[envs] - 1 - drawn)) % self._size

    def sample(self, batch_size: int | None) -> tuple[Batch, np.ndarray]:
        """The steps at `sample_indices`, and those indices."""
        indices = self.sample_indices(batch_size)
        return self[indices], indices

    def _is_last(self, indices: np.ndarray) -> Any:
        """Whether no stored step follows: the episode has ended, was given up at a reset, or has got no further."""
        envs, rows = np.divmod(indices, self._size)
        ages = (self._newest()[envs] - rows) % self._size
        is_outside = (ages == 0) | (ages >= self._sizes()[envs])
        return self._flag("dones", indices) | self._flag("timeouts", indices) | is_outside

    def _newest(self) -> np.ndarray:
        """By environment, the row of its latest step."""
        return np.array([ring.pos - 1 for ring in self.buffers], np.int64) % self._size

    def _moved(self, indices: np.ndarray, by: int) -> np.ndarray:
        envs, rows = np.divmod(indices, self._size)
        return np.asarray(envs * self._size + (rows + by) % self._size)

    def next(self, index: Any) -> Any:
        """The index of the following step of the same episode, or `index` itself where there is none."""
        indices = self._checked(index)
        return np.where(self._is_last(indices), indices, self._moved(indices, 1))[()]

    def prev(self, index: Any) -> Any:
        """The index of the step before in the same episode, or `index` itself where there is none."""
        indices = self._checked(index)
        before = self._moved(indices, -1)
        return np.where(self._is_last(before), indices, before)[()]

    def unfinished_index(self) -> np.ndarray:
        """The newest step of each environment, where that did not end an episode."""
        newest = (np.arange(len(self.buffers)) * self._size + self._newest())[self._sizes() > 0]
        return newest[~self._flag("dones", newest)] if newest.size else newest

    # Training from it

    def copy_into(self, replay_buffer: Any) -> None:
        """Adds every step to a buffer that a model can train from, such as `model.replay_buffer`."""
        if not len(self):
            return
        dealer = Dealer(replay_buffer, len(self.buffers))
        dealer.begin()
        for env, ring in enumerate(self.buffers):
            check_for_correct_spaces(ring, replay_buffer.observation_space, replay_buffer.action_space)
            for index in self._stored(env).tolist():
                dealer.put(env, self._transition(index, dealer.keeps_masks and ring.masked))
                if ring.timeouts[index % self._size, self._column_of(env)]:
                    dealer.end_episode(env)
            dealer.end_episode(env)
        dealer.flush()
        replay_buffer.end_episodes()
        if dealer.n_waiting:
            warnings.warn(
                f"{dealer.n_waiting} of {len(self)} steps were left out, since the replay buffer takes them "
                f"{replay_buffer.n_envs} at a time. One with n_envs=1 takes all.",
                stacklevel=2,
            )

    def move_into(self, replay_buffer: ReplayBuffer) -> None:
        """`copy_into`, after which this is a view of that buffer: it has its size and its steps, and no infos."""
        if not isinstance(replay_buffer, ReplayBuffer):
            raise TypeError(f"Only canter's own replay buffers can be read as a Batch, unlike {type(replay_buffer)}.")
        if replay_buffer is not self.shared:
            self.copy_into(replay_buffer)
        self.shared, self.buffer_num, self._size = replay_buffer, replay_buffer.n_envs, replay_buffer.buffer_size
        self.maxsize, self.buffers = self._size * self.buffer_num, [replay_buffer] * self.buffer_num
        self._notes = {key: {} for key in self._notes}

    def _transition(self, index: int, with_masks: bool) -> Transition:
        ring, at = self.buffers[index // self._size], (index % self._size, self._column_of(index // self._size))
        obs, next_obs = (
            map_space(lambda leaf, rows: rows[at].reshape(leaf.shape), ring.observation_space, arrays)
            for arrays in (ring.observations, ring.next_observations)
        )
        info = self._notes["info"].get(index, {}) | {"TimeLimit.truncated": bool(ring.dones[at] and ring.timeouts[at])}
        masks = (ring.action_masks[at], ring.next_action_masks[at]) if with_masks else (None, None)
        return Transition(obs, next_obs, ring.actions[at], ring.rewards[at], ring.dones[at], info, *masks)


def _named(space: spaces.Space, value: Any) -> Any:
    """A `Batch` has only names for keys, so a Tuple's parts are "0", "1" and so on."""
    return Batch({str(key): _named(child, value[key]) for key, child in children(space)}) if is_nested(space) else value
