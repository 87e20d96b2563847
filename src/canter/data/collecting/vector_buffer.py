"""Tianshou's view of experience: a ring for each environment, read back as a `Batch`."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from canter.data.batch import Batch
from canter.data.batch.tree import leaves
from canter.data.collecting.dealer import Dealer
from canter.data.collecting.step import Step, Transition
from canter.data.replay import ReplayBuffer
from canter.envs.spaces import check_for_correct_spaces
from canter.envs.structure import children, is_nested, map_space, stack
from canter.nets.actions import fit_to_space
from canter.replay.tree import leaves_of

KEYS = ("obs", "act", "rew", "terminated", "truncated", "done", "obs_next", "info", "policy")
_MEMORY = ("hidden", "cell")


class VectorReplayBuffer:
    """Keeps the latest steps of each environment apart, however unevenly they come. A `Collector` fills it.

    Environment i has the indices from `i * ceil(total_size / buffer_num)` on. `obs`, `act`, `rew`, `terminated`,
    `truncated`, `done`, `obs_next`, `info` and `policy` are copies with a row for every index, written or not.

    The arrays are a `ReplayBuffer`'s, with a position for each column in place of its one.

    :ivar shared: the buffer that `move_into` has made this a view of, or None.
    """

    def __init__(self, total_size: int, buffer_num: int) -> None:
        if not (total_size >= 1 and buffer_num >= 1 and buffer_num == int(buffer_num)):
            raise ValueError(f"total_size and buffer_num must be at least 1, not {total_size} and {buffer_num}.")
        self.buffer_num = int(buffer_num)
        self._size = math.ceil(total_size / buffer_num)
        self.maxsize = self._size * self.buffer_num
        self.shared: ReplayBuffer | None = None
        self._arrays: Any = None
        """Made once a collector has told the spaces."""
        self._written = np.zeros(self.buffer_num, np.int64)
        self._notes: dict[str, dict[int, dict[str, Any]]] = {"info": {}, "policy": {}}
        self._examples: dict[str, dict[str, Any]] = {key: {} for key in self._notes}
        """A value for every key that a note has had, so that any rows are read back with the same keys."""
        self._writer: object = None
        """Stands for whoever wrote the latest steps."""

    # Writing

    def _prepare(self, env: Any, masked: bool) -> None:
        if self.buffer_num < env.num_envs:
            raise ValueError(f"The buffer has buffer_num={self.buffer_num}, too few for {env.num_envs} environments.")
        if self._arrays is None:
            both, masked = (env.observation_space, env.action_space), masked and not is_nested(env.action_space)
            self._arrays = ReplayBuffer(self.maxsize, *both, "cpu", self.buffer_num, masked=masked)
        check_for_correct_spaces(env, self._arrays.observation_space, self._arrays.action_space)

    def _write(self, steps: list[Step], hidden_keys: tuple[str, ...]) -> None:
        arrays, written, places = self._arrays, self._written.tolist(), {}
        for time, step in enumerate(steps):
            for env in step.envs:
                row, written[env] = written[env] % self._size, written[env] + 1
                places[row, env] = time, bool(step.infos[env].get("TimeLimit.truncated"))
                self._take_notes(env * self._size + row, step, env, hidden_keys)
        rows, envs, times, timeouts = np.array([place + what for place, what in places.items()]).T
        fields, space = dict(zip(Step._fields, zip(*steps))), arrays.observation_space
        columns = {name: np.array(fields[name]) for name in ("actions", "rewards", "dones")}
        columns |= {"observations": stack(space, fields["obs"]), "next_observations": stack(space, fields["next_obs"])}
        if steps[0].masks is not None:
            columns |= {"action_masks": np.array(fields["masks"]), "next_action_masks": np.array(fields["next_masks"])}
        elif arrays.masked:
            arrays.action_masks[rows, envs] = arrays.next_action_masks[rows, envs] = True
        targets = leaves_of([getattr(arrays, name) for name in columns])
        for array, values in zip(targets, leaves_of(columns), strict=True):
            array[rows, envs] = values[times, envs].reshape(len(rows), *array.shape[2:])
        arrays.timeouts[rows, envs], self._written[:] = timeouts, written

    def _take_notes(self, index: int, step: Step, env: int, hidden_keys: tuple[str, ...]) -> None:
        info = self._notes["info"][index] = {**step.infos[env], "env_id": env}
        for key in hidden_keys:
            info.pop(key, None)
        self._examples["info"].update(info)
        if step.memory is None:
            self._notes["policy"].pop(index, None)
        else:
            state = {name: part[:, env].copy() for name, part in zip(_MEMORY, step.memory)}
            self._notes["policy"][index] = self._examples["policy"] = {"hidden_state": state}

    def _end_episodes(self) -> None:
        self._arrays.timeouts[self._place(self.unfinished_index())] = 1

    def reset(self, keep_statistics: bool = False) -> None:
        """Forgets every step. The returns of episodes in progress are the collector's, so there is nothing to keep."""
        self._written[:] = 0
        if self.shared is not None:
            self.shared.reset()

    # Reading

    def _extent(self) -> tuple[np.ndarray, np.ndarray]:
        """By environment, the row of the latest step, and how many are stored."""
        if self.shared is None:
            return (self._written - 1) % self._size, np.minimum(self._written, self._size)
        newest, count = (self.shared.pos - 1) % self._size, self.shared._drawable_rows()[1]
        return np.full(self.buffer_num, newest), np.full(self.buffer_num, count)

    def _place(self, indices: Any) -> tuple[Any, Any]:
        """Where steps are in the arrays, [time, env]."""
        return indices % self._size, indices // self._size

    def __len__(self) -> int:
        return int(self._extent()[1].sum())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(total_size={self.maxsize}, buffer_num={self.buffer_num}) of {len(self)} steps"

    def __getattr__(self, key: str) -> Any:
        if key not in KEYS or self._arrays is None:
            reason = ", since no collector has been given it" if key in KEYS else ""
            raise AttributeError(f"This {type(self).__name__} has no {key!r}{reason}.")
        column = self._column(key, np.arange(self.maxsize))
        for array in [value for *_, value in leaves(column)] if isinstance(column, Batch) else [column]:
            if isinstance(array, np.ndarray):
                array.flags.writeable = False  # an assignment would not reach the buffer
        return column

    def __setattr__(self, key: str, value: Any) -> None:
        if key in KEYS:
            raise AttributeError(
                f"Only a collector writes a {type(self).__name__}'s {key!r}. To change steps, copy_into a replay "
                "buffer and change its arrays."
            )
        super().__setattr__(key, value)

    def __getitem__(self, index: Any) -> Batch:
        """The steps at an index or at several. A slice is of the stored steps, in the order of `sample_indices(0)`."""
        indices = self.sample_indices(0)[index] if isinstance(index, slice) else self._checked(index)
        return Batch() if self._arrays is None else Batch({key: self._column(key, indices) for key in KEYS})

    def __iter__(self) -> Iterator[Batch]:
        return map(self.__getitem__, self.sample_indices(0))

    def _checked(self, index: Any) -> np.ndarray:
        indices, limit = np.asarray(index), self.maxsize
        if indices.dtype == bool and indices.shape == (limit,):
            return np.flatnonzero(indices)
        if indices.size and (indices.dtype.kind not in "iu" or indices.min() < -limit or indices.max() >= limit):
            raise IndexError(f"An index of this buffer is a whole number below {limit}, unlike {index!r}.")
        return indices.astype(np.int64) % limit

    def _column(self, key: str, indices: np.ndarray) -> Any:
        arrays, at = self._arrays, self._place(indices.ravel())

        def shaped(leaf: Any, rows: np.ndarray) -> Any:
            return rows.reshape(indices.shape + leaf.shape)[()]

        if key in ("obs", "obs_next"):
            space, parts = arrays.observation_space, arrays.observations if key == "obs" else arrays.next_observations
            return _named(space, map_space(lambda leaf, part: shaped(leaf, part[at]), space, parts))
        if key == "act":
            space, actions = arrays.action_space, arrays.actions[at]
            return _named(
                space, map_space(shaped, space, fit_to_space(actions, space) if is_nested(space) else actions)
            )
        if key in self._notes:
            notes = [self._notes[key].get(index, {}) for index in indices.ravel().tolist()]
            present = set().union(*notes)
            notes.append({name: value for name, value in self._examples[key].items() if name not in present})
            if not any(notes):
                return Batch()
            return Batch(notes if notes[-1] else notes[:-1])[np.arange(indices.size).reshape(indices.shape)[()]]
        at = self._place(indices)
        if key == "rew":
            return arrays.rewards[at].astype(np.float64)
        done, timed_out = arrays.dones[at] != 0, arrays.timeouts[at] != 0
        return {"done": done, "terminated": done & ~timed_out, "truncated": done & timed_out}[key]

    def sample_indices(self, batch_size: int | None) -> np.ndarray:
        """Drawn uniformly, with replacement. For 0 or None, every step: env by env, and oldest first."""
        (newest, sizes), total = self._extent(), len(self)
        if batch_size and (batch_size < 0 or not total):
            raise ValueError(f"Cannot sample {batch_size} steps from a buffer that holds {total}.")
        ends, ranks = sizes.cumsum(), np.random.randint(total, size=batch_size) if batch_size else np.arange(total)
        envs = ends.searchsorted(ranks, side="right")
        return envs * self._size + (newest[envs] - (ends[envs] - 1 - ranks)) % self._size

    def sample(self, batch_size: int | None) -> tuple[Batch, np.ndarray]:
        """The steps at `sample_indices`, and those indices."""
        indices = self.sample_indices(batch_size)
        return self[indices], indices

    def _is_last(self, indices: np.ndarray) -> Any:
        """Whether no stored step follows: the episode has ended, was given up at a reset, or has got no further."""
        if self._arrays is None:
            return np.ones(indices.shape, bool)
        (newest, sizes), (rows, envs) = self._extent(), self._place(indices)
        ages = (newest[envs] - rows) % self._size
        is_marked = (self._arrays.dones[rows, envs] != 0) | (self._arrays.timeouts[rows, envs] != 0)
        return is_marked | (ages == 0) | (ages >= sizes[envs])

    def _moved(self, indices: np.ndarray, by: int) -> np.ndarray:
        rows, envs = self._place(indices)
        return envs * self._size + (rows + by) % self._size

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
        newest, sizes = self._extent()
        indices = (np.arange(self.buffer_num) * self._size + newest)[sizes > 0]
        return indices[self._arrays.dones[self._place(indices)] == 0] if indices.size else indices

    # Training from it

    def copy_into(self, replay_buffer: Any) -> None:
        """Adds every step to a buffer that a model can train from, such as `model.replay_buffer`."""
        indices = self.sample_indices(0)
        if not indices.size:
            return
        check_for_correct_spaces(self._arrays, replay_buffer.observation_space, replay_buffer.action_space)
        dealer = Dealer(replay_buffer, 1)
        dealer.begin()
        for index, is_last in zip(indices.tolist(), self._is_last(indices)):
            dealer.put(0, self._transition(index, dealer.keeps_masks and self._arrays.masked))
            if is_last:
                dealer.end_episode(0)
        dealer.flush()
        replay_buffer.end_episodes()
        if dealer.n_waiting:
            warnings.warn(
                f"{dealer.n_waiting} of {len(indices)} steps were left out, since the replay buffer takes them "
                f"{replay_buffer.n_envs} at a time. One with n_envs=1 takes all.",
                stacklevel=2,
            )

    def move_into(self, replay_buffer: ReplayBuffer) -> None:
        """`copy_into`, after which this is a view of that buffer: it has its size and its steps, and no infos."""
        if not isinstance(replay_buffer, ReplayBuffer):
            raise TypeError(f"Only canter's own replay buffers can be read as a Batch, unlike {type(replay_buffer)}.")
        if replay_buffer is not self.shared:
            self.copy_into(replay_buffer)
        self.shared = self._arrays = replay_buffer
        self.buffer_num, self._size = replay_buffer.n_envs, replay_buffer.buffer_size
        self.maxsize, self._notes = self._size * self.buffer_num, {key: {} for key in self._notes}
        self._examples = {key: {} for key in self._notes}

    def _transition(self, index: int, with_masks: bool) -> Transition:
        arrays, at = self._arrays, self._place(index)
        obs, next_obs = (
            map_space(lambda leaf, rows: rows[at].reshape(leaf.shape), arrays.observation_space, parts)
            for parts in (arrays.observations, arrays.next_observations)
        )
        timed_out = bool(arrays.dones[at] and arrays.timeouts[at])
        info = self._notes["info"].get(index, {}) | {"TimeLimit.truncated": timed_out}
        masks = (arrays.action_masks[at], arrays.next_action_masks[at]) if with_masks else (None, None)
        return Transition(obs, next_obs, arrays.actions[at], arrays.rewards[at], arrays.dones[at], info, *masks)


def _named(space: spaces.Space, value: Any) -> Any:
    """A `Batch` has only names for keys, so a Tuple's parts are "0", "1" and so on."""
    return Batch({str(key): _named(child, value[key]) for key, child in children(space)}) if is_nested(space) else value
