"""The buffer of off-policy algorithms: a ring of transitions, with options that all combine."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from canter.data.buffers import BaseBuffer, built_in, overridden
from canter.data.memory import allocating, reserve
from canter.data.replay import observations as storage
from canter.data.replay.priorities import Priorities
from canter.data.replay.reader import Reader
from canter.data.replay.regroup import regroup
from canter.data.replay.sampler import Sampler
from canter.data.samples import DictReplayBufferSamples, ReplayBufferSamples, Transitions
from canter.envs.masks import mask_size
from canter.envs.structure import map_space, nest
from canter.legacy import Guided
from canter.ops.schedules import LinearSchedule, Schedule, value_at
from canter.replay import aligned
from canter.replay.step import CPU
from canter.replay.tree import map_leaves

DEFAULT_GAMMA = 0.99
_HOOKS = ("to_torch", "_normalize_obs", "_normalize_reward")
_SAMPLING = ("sample", "_get_samples", "update_priorities", "size", *_HOOKS)


@built_in
class ReplayBuffer(BaseBuffer, Guided):
    """Keeps the latest `buffer_size` transitions of all environments together, in arrays of [time, env, ...].

    :param optimize_memory_usage: store an observation once, and not again as the step before's next observation.
    :param handle_timeout_termination: sample a step that hit a time limit as not done, so that its target bootstraps.
    :param n_steps: how many rewards to add up before bootstrapping. It may be assigned later, as may `gamma`.
    :param gamma: the discount within those steps.
    :param prioritized: draw a transition in proportion to `(error + eps) ** alpha`.
    :param beta: how far the weights undo the bias of that: a number, or a function of `progress_remaining`. By default
        it rises from 0.4 to 1.
    :param masked: keep the actions that were allowed before and after each step.
    :param frame_stack: how many frames each image is a stack of, so that each is stored once. Also (frames, axis), or
        a dict of either by key. A model finds this out from its environment.
    """

    observations: Any
    next_observations: Any
    action_masks: Any = None
    next_action_masks: Any = None
    _always_discounts = False
    _own_bytes = 0
    """What a built-in subclass stores for each step."""
    _n_steps_is_the_users = False
    """Whether a subclass has an attribute of that name for n-step returns of its own, which must not be taken twice."""
    _reader: Reader | None = None
    _drawn: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        *,
        n_steps: int = 1,
        gamma: float = DEFAULT_GAMMA,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float | Schedule | None = None,
        eps: float = 1e-6,
        masked: bool = False,
        frame_stack: storage.FrameStacks = None,
    ) -> None:
        self._check_observation_space(observation_space)
        super().__init__(max(int(buffer_size) // n_envs, 1), observation_space, action_space, device, n_envs=n_envs)
        if optimize_memory_usage and self.buffer_size < 2:
            raise ValueError(f"optimize_memory_usage needs a buffer_size of at least 2 * n_envs, not {buffer_size}.")
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma
        self.alpha, self.beta, self.eps = alpha, LinearSchedule(0.4, 1.0, 1.0) if beta is None else beta, eps
        self.progress_remaining = 1.0
        self.prioritized = prioritized
        self.masked = self._keeps_masks = masked
        self._n_steps_given = n_steps

        steps = (self.buffer_size, n_envs)
        layouts = storage.plan(observation_space, steps, optimize_memory_usage, frame_stack)
        action_dtype = np.dtype(action_space.dtype or np.float32)
        if isinstance(action_space, spaces.Box):  # whose actions a model stores scaled to [-1, 1], even whole numbers
            action_dtype = np.promote_types(action_dtype, np.float32)
        action_dtype = np.dtype(self._maybe_cast_dtype(action_dtype))
        choices = _choices(action_space) if masked else 0
        per_step = self.action_dim * action_dtype.itemsize + 12 + 2 * choices + 64 * prioritized + self._own_bytes
        needed = sum(layout.bytes_when_full() for layout in layouts) + math.prod(steps) * per_step
        with allocating("the replay buffer", needed, storage.ways_to_shrink(layouts)):
            pairs = [layout.allocate() for layout in layouts]
            self.observations, self.next_observations = (nest(observation_space, parts) for parts in zip(*pairs))
            self.actions = reserve((*steps, self.action_dim), action_dtype)
            self.rewards, self.dones, self.timeouts = (np.zeros(steps, np.float32) for _ in range(3))
            if masked:
                self.action_masks, self.next_action_masks = (np.zeros((*steps, choices), bool) for _ in range(2))
            self._priority_trees = Priorities(math.prod(steps)) if prioritized else None
        self._added = 0
        self._ranked = (0, 0, 0)
        """`_added`, `pos` and `size()` when priorities were last given to new steps."""
        self._steps_ahead()
        self.sampler_state()

    def _check_observation_space(self, space: spaces.Space) -> None:
        """Raises if this class is not for such observations."""

    @staticmethod
    def _maybe_cast_dtype(dtype: Any) -> Any:
        """The dtype in which actions are stored. Networks work in float32."""
        return np.float32 if dtype == np.float64 else dtype

    # Storing

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: Sequence[dict[str, Any]],
        *,
        action_masks: np.ndarray | None = None,
        next_action_masks: np.ndarray | None = None,
    ) -> None:
        """Stores one step of every environment. Where an episode ends, `next_obs` is its last observation.

        :param action_masks: bool [env, action], like `next_action_masks`. None allows every action.
        """
        row, rows, next_rows = self.pos, self.observations, self.next_observations
        if self._keeps_masks:
            self.action_masks[row] = True if action_masks is None else action_masks
            self.next_action_masks[row] = True if next_action_masks is None else next_action_masks
        elif action_masks is not None or next_action_masks is not None:
            raise ValueError("This replay buffer does not keep action masks. Make it with masked=True.")
        if type(next_rows) is type(obs) is np.ndarray and obs.ndim + 1 == rows.ndim:
            rows[row] = obs
            next_rows[row] = next_obs
        else:
            store = functools.partial(storage.store, row, row > 0 or self.full, self.optimize_memory_usage)
            map_space(store, self.observation_space, rows, next_rows, obs, next_obs)
        self.actions[row] = np.asarray(action).reshape(self.n_envs, self.action_dim)
        self.rewards[row] = reward
        self.dones[row] = done
        timeouts = self.timeouts
        timeouts[row] = 0
        if self.handle_timeout_termination:
            for index, info in enumerate(infos):
                if info.get("TimeLimit.truncated"):
                    timeouts[row, index] = 1
        self._advance()

    def _advance(self) -> None:
        self._added += 1
        self.pos += 1
        if self.pos == self.buffer_size:
            self.pos, self.full = 0, True

    def end_episodes(self, envs: Sequence[int] | None = None) -> None:
        """Marks the episodes in progress as cut short, as by a time limit. Call it before resetting the envs.

        :param envs: the columns to do that in, if not all.
        """
        if self.size():
            going_on = np.flatnonzero(self.dones[self.pos - 1] == 0)
            self.timeouts[self.pos - 1, going_on if envs is None else [i for i in going_on if i in envs]] = 1

    def reset(self) -> None:
        super().reset()
        self._ranked = (self._added, 0, 0)
        if self._priority_trees is not None:
            self._priority_trees = Priorities(self._priority_trees.count)

    def regrouped(self, n_envs: int) -> "ReplayBuffer":
        """A new buffer for another number of environments, with these steps less the few that do not divide evenly."""
        return regroup(self, n_envs, ReplayBuffer)

    def _carry_over(self, old: Any, rows: np.ndarray, envs: np.ndarray) -> None:
        """Remakes a subclass's own arrays, once the others hold the steps at these places, [time, env], of `old`."""

    # Sampling

    def can_sample(self) -> bool:
        return self.full or self.pos > 0

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """`ReplayBufferSamples`, or `Transitions` if prioritised or masked. `env` is a `VecNormalize` to apply."""
        if not self.can_sample():
            raise ValueError("The replay buffer has nothing to sample yet.")
        if self._priority_trees is None:
            first, count = self._drawable_rows()
            return self.checked(self._get_samples((self._below(count, batch_size) + first) % self.buffer_size, env=env))
        indices, weights = self._draw_by_priority(batch_size)
        self._drawn = rows, _ = np.divmod(indices, self.n_envs)
        try:
            batch = self._get_samples(rows, env=env)
            if self._drawn is not None and self.n_envs > 1:
                raise TypeError(
                    f"{type(self).__name__}._get_samples chooses environments itself, so it cannot follow priorities. "
                    "Have it pass `batch_inds` on to super()._get_samples, or use one environment."
                )
        finally:
            self._drawn = None
        return self.checked(self._weighted(batch, indices, weights))

    def _get_samples(self, batch_inds: np.ndarray, env: Any = None) -> Any:
        """The transitions in these rows, each from an environment chosen at random, or by priority."""
        rows = np.asarray(batch_inds, np.int64)
        envs: Any
        if self._drawn is not None and np.array_equal(rows, self._drawn[0]):
            envs, self._drawn = self._drawn[1], None
        else:
            envs = self._below(self.n_envs, len(rows)) if self.n_envs > 1 else 0
        return self._finished(self._gathered(rows, envs, env), env)

    def checked(self, batch: Any) -> Any:
        """Returns `batch`, unless it lacks what an option of this buffer calls for."""
        needs = self._steps_ahead() > 1, self._keeps_masks, self._priority_trees is not None
        for field, wanted in zip(("discounts", "action_masks", "indices"), needs):
            if wanted and getattr(batch, field, None) is None:
                raise TypeError(
                    f"{type(self).__name__} gave a batch with no `{field}`. Where it overrides sample or "
                    "_get_samples, have it call super() and change the result with `_replace`."
                )
        return batch

    def _drawable_rows(self) -> tuple[int, int]:
        """The first, and how many. With each observation stored once, the oldest row has already lost its own."""
        if self.full and self.optimize_memory_usage:
            return (self.pos + 1) % self.buffer_size, self.buffer_size - 1
        return 0, self.size()

    def _below(self, limit: Any, count: int) -> np.ndarray:
        return (self._generator.random(count) * limit).astype(np.int64)

    def _gathered(self, rows: np.ndarray, envs: Any, env: Any, rewards_of: Any = None) -> Transitions:
        """Tensors on the CPU, of which only the rewards have been normalised: each is clipped before any are added.

        :param rewards_of: gives the rewards of steps [batch, n_steps], in place of the stored ones.
        """
        reader = self._current_reader()
        indices = (rows + self.buffer_size * (rows < 0)) * self.n_envs + envs
        ahead = None if reader.sampler.n_steps is None else reader.look_ahead(self.sampler_state(), indices)
        batch = reader.gather(indices, ahead)
        if rewards_of is None and env is None and not overridden(self, "_normalize_reward"):
            return batch
        steps = indices[:, None] if ahead is None else ahead.steps
        rewards = self.rewards.reshape(-1)[steps] if rewards_of is None else rewards_of(steps)
        rewards = self._normalize_reward(rewards.reshape(-1, 1), env)
        if ahead is not None:
            rewards = (ahead.powers * rewards.reshape(steps.shape)).sum(1, keepdims=True)
        return batch._replace(rewards=torch.from_numpy(np.array(rewards, np.float32)))

    def _finished(self, batch: Transitions, env: Any) -> Any:
        """The record that `sample` returns: normalised, and on the device."""
        if env is not None or self.device != CPU or overridden(self, *_HOOKS):
            arrays = map_leaves(lambda leaf: None if leaf is None else leaf.numpy(), batch)
            obs, next_obs = (self._normalize_obs(part, env) for part in (arrays.observations, arrays.next_observations))
            arrays = arrays._replace(observations=obs, next_observations=next_obs)
            convert = self.to_torch if overridden(self, "to_torch") else functools.partial(self.to_torch, copy=False)
            batch = map_leaves(lambda leaf: None if leaf is None else convert(leaf), arrays)
        batch = map_leaves(_aligned, batch)
        if self._keeps_masks or self._priority_trees is not None:
            return batch
        return (DictReplayBufferSamples if type(batch.observations) is dict else ReplayBufferSamples)(*batch[:6])

    # Priorities

    def get_priorities(self) -> np.ndarray:
        """A copy of what each step's chance of being drawn is proportional to, [time, env]."""
        self.sampler_state()
        return self._require_priorities().leaves.reshape(-1, self.n_envs).copy()

    def update_priorities(self, indices: Any, errors: Any) -> None:
        """Takes a batch's `indices` and each sample's error. Of two errors for one step, the last counts."""
        self._require_priorities()
        indices, errors = (np.ravel(x.numpy(force=True) if isinstance(x, Tensor) else x) for x in (indices, errors))
        if len(indices) != len(errors) or (len(indices) and indices.dtype.kind not in "iu"):
            raise ValueError(f"Expected an integer index for each of {len(errors)} errors, not {indices!r}.")
        if not np.isfinite(errors).all():
            raise ValueError("A priority is NaN or infinite; none was changed. Has the loss diverged?")
        reader = self._current_reader()
        reader.update_priorities(self.sampler_state(), indices.astype(np.int64), errors.astype(np.float64))

    def _require_priorities(self) -> Priorities:
        if self._priority_trees is None:
            raise ValueError("This replay buffer has no priorities. Make it with prioritized=True.")
        return self._priority_trees

    def _draw_by_priority(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return self._current_reader().draw_by_priority(self.sampler_state(), self._generator.random(count))

    def _weighted(self, batch: Any, indices: np.ndarray, weights: np.ndarray) -> Transitions:
        fields = {name: getattr(batch, name, None) for name in Transitions._fields}
        return Transitions(**fields | {"indices": self.to_torch(indices), "weights": self.to_torch(weights)})  # type: ignore[arg-type]

    def _rank_new_steps(self, priorities: Priorities) -> None:
        """Gives the highest priority to what is new. It goes by `pos` too, to see rows that the user has written."""
        (added, pos, size), rows, width = self._ranked, self.buffer_size, self.n_envs
        self._ranked = _, now, filled = (self._added, self.pos, self.size())
        count, highest = max(self._added - added, (now - pos) % rows), priorities.sums.item(0)
        if count >= rows or filled != min(size + count, rows):
            priorities.leaves[filled * width :] = 0
            priorities.leaves[: filled * width] = highest
            priorities.refresh(0, priorities.count)
        elif count:
            priorities.assign(max(now - count, 0) * width, now * width, highest)
            if count > now:
                priorities.assign((rows + now - count) * width, rows * width, highest)
        if self.full and self.optimize_memory_usage and (count or filled != size):
            priorities.assign(now % rows * width, (now % rows + 1) * width, 0)

    # Sampling inside an update

    def sampler(self) -> Sampler | str:
        """What a recorded update samples with, or the reason why Python has to call `sample`."""
        if method := overridden(self, *_SAMPLING):
            return f"{type(self).__name__}.{method} is not the built-in one"
        return self._current_reader().sampler

    def sampler_state(self) -> np.ndarray:
        """What a `Sampler` needs to know about the buffer as it is now. Ask again after any `add`."""
        (first, count), width = self._drawable_rows(), self.n_envs
        if not self.gamma >= 0:
            raise ValueError(f"gamma must not be negative, and is {self.gamma}.")
        if self._priority_trees is None:
            return np.array((count * width, first * width, self.pos * width, self.gamma), np.float64)
        self._rank_new_steps(self._priority_trees)
        beta = value_at(self.beta, min(max(self.progress_remaining, 0.0), 1.0))
        if not (self.alpha >= 0 and beta >= 0 and self.eps > 0):
            raise ValueError(f"Priorities need alpha >= 0, beta >= 0 and eps > 0: {self.alpha}, {beta}, {self.eps}.")
        state = count * width, first * width, self.pos * width, self.gamma, beta, self.alpha, self.eps
        return np.array(state, np.float64)

    def _steps_ahead(self) -> int:
        if self._n_steps_is_the_users:
            return 1
        if not (isinstance(self.n_steps, int | np.integer) and self.n_steps >= 1):
            raise ValueError(f"n_steps must be a whole number of at least 1, not {self.n_steps!r}.")
        return int(self.n_steps)

    def _current_reader(self) -> Reader:
        reader = self._reader
        if reader is None or not reader.is_current(self):
            n_steps = self._steps_ahead()
            reader = self._reader = Reader(self, n_steps if n_steps > 1 or self._always_discounts else None)
        reader.runtime.backend = "eager" if self._runtime.backend == "eager" else "auto"
        return reader

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_reader", "_drawn")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def _aligned(leaf: Any) -> Any:
    """So that how a network rounds does not depend on where NumPy has put a batch, which a resume changes."""
    return aligned(leaf) if isinstance(leaf, Tensor) else leaf


def _choices(space: spaces.Space) -> int:
    """The length of an action mask."""
    if size := mask_size(space):
        return size
    raise ValueError(f"Action masks need discrete actions, not {space}.")
