"""Hindsight experience replay (Andrychowicz et al. 2017): learning as if what was achieved had been the goal."""

import enum
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.data.buffers import built_in
from canter.data.replay.buffer import DEFAULT_GAMMA
from canter.data.replay.observations import FrameStacks
from canter.data.replay.priorities import Priorities
from canter.data.replay.variants import DictReplayBuffer
from canter.envs.faults import BadStepError, is_finite
from canter.envs.stepping import snapshot
from canter.envs.structure import map_space
from canter.ops.schedules import Schedule
from canter.replay.tree import leaves_of, map_leaves, with_leaves


class GoalSelectionStrategy(enum.Enum):
    """Which step of its episode a transition takes a new goal from: its own or a later one, the last, or any."""

    FUTURE = 0
    FINAL = 1
    EPISODE = 2


KEY_TO_GOAL_STRATEGY = {strategy.name.lower(): strategy for strategy in GoalSelectionStrategy}


def _strategy(given: Any) -> GoalSelectionStrategy:
    name = getattr(given, "name", given)  # Stable-Baselines3's enum has the same names
    if not isinstance(name, str) or name.lower() not in KEY_TO_GOAL_STRATEGY:
        raise ValueError(f"goal_selection_strategy must be one of {list(KEY_TO_GOAL_STRATEGY)}, not {given!r}.")
    return KEY_TO_GOAL_STRATEGY[name.lower()]


@built_in
class HerReplayBuffer(DictReplayBuffer):
    """Samples from finished episodes, and gives most of each batch a goal that was reached in the same episode.

    `ep_start` and `ep_length`, [time, env], say which rows hold each step's episode. The length is 0 until it ends.
    An episode that fills the whole buffer counts as finished there, and its rest as another. The arguments not listed
    here are `ReplayBuffer`'s.

    :param env: a VecEnv whose `compute_reward(achieved_goal, desired_goal, infos)` takes batches. It is not saved or
        copied with the buffer, and may be None until `set_env`.
    :param n_sampled_goal: how many relabelled transitions a batch has for each one that keeps its goal.
    :param goal_selection_strategy: "future", "final" or "episode".
    :param copy_info_dict: keep each step's info for `compute_reward`, which otherwise gets empty ones.
    """

    _own_bytes = 24

    _is_adding = False

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Dict,
        action_space: spaces.Space,
        env: Any,
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_sampled_goal: int = 4,
        goal_selection_strategy: GoalSelectionStrategy | str = "future",
        copy_info_dict: bool = False,
        *,
        n_steps: int = 1,
        gamma: float = DEFAULT_GAMMA,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float | Schedule | None = None,
        eps: float = 1e-6,
        masked: bool = False,
        frame_stack: FrameStacks = None,
    ) -> None:
        if not {"achieved_goal", "desired_goal"} <= set(getattr(observation_space, "spaces", None) or ()):
            raise ValueError(f"HER needs a Dict with 'achieved_goal' and 'desired_goal', not {observation_space}.")
        if n_sampled_goal < 0:
            raise ValueError(f"n_sampled_goal must not be negative, and is {n_sampled_goal}.")
        super().__init__(
            buffer_size,
            observation_space,
            action_space,
            device,
            n_envs,
            optimize_memory_usage,
            handle_timeout_termination,
            n_steps=n_steps,
            gamma=gamma,
            prioritized=prioritized,
            alpha=alpha,
            beta=beta,
            eps=eps,
            masked=masked,
            frame_stack=frame_stack,
        )
        self.env = env
        self.copy_info_dict = copy_info_dict
        self.goal_selection_strategy = _strategy(goal_selection_strategy)
        self.n_sampled_goal = n_sampled_goal
        self.her_ratio = 1 - 1 / (n_sampled_goal + 1)
        self._allocate_episodes()

    def _allocate_episodes(self) -> None:
        self._is_adding = False
        self.infos = np.full(self.rewards.shape, {}, object)
        self.ep_start, self.ep_length = (np.zeros(self.rewards.shape, np.int64) for _ in range(2))
        self._current_ep_start = np.zeros(self.n_envs, np.int64)
        self._finished_steps = 0

    def set_env(self, env: Any) -> None:
        """Gives the buffer the environment that computes its rewards."""
        self.env = env

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"env": None}

    # Keeping track of episodes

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
        row, step = self.pos, (obs, next_obs, action, reward, done, infos)
        if self._is_adding:
            self._recount_episodes()
        self._is_adding = True
        super().add(*step, action_masks=action_masks, next_action_masks=next_action_masks)
        self._evict(self.pos if self.optimize_memory_usage else row)
        if self.copy_info_dict:
            self.infos[row] = [snapshot(info) for info in infos]
        self.ep_start[row] = self._current_ep_start
        overwritten_next = (self.pos + bool(self.optimize_memory_usage)) % self.buffer_size
        for index, (ended, start) in enumerate(zip(self.dones[row].tolist(), self._current_ep_start.tolist())):
            if ended or start == overwritten_next:
                self._compute_episode_length(index)
        self._is_adding = False

    def _recount_episodes(self) -> None:
        """After Ctrl-C has left `add` half done. The row that was next may be torn, and is left out."""
        rows = (np.arange(1, self.buffer_size) + self.pos) % self.buffer_size if self.full else np.arange(self.pos)
        self.ep_length[:], self._current_ep_start[:] = 0, rows[0] if len(rows) else self.pos
        for index in range(self.n_envs):
            stops = (np.flatnonzero(self.dones[rows, index]) + 1).tolist()
            for start, stop in zip([0, *stops], stops):
                episode = rows[start:stop]
                self.ep_start[episode, index], self.ep_length[episode, index] = episode[0], len(episode)
                self._current_ep_start[index] = (episode[-1] + 1) % self.buffer_size
            self.ep_start[rows[stops[-1] if stops else 0 :], index] = self._current_ep_start[index]
        self._finished_steps = int(np.count_nonzero(self.ep_length))
        if (priorities := self._priority_trees) is not None:
            leaves = priorities.leaves.reshape(-1, self.n_envs)
            leaves[:] = np.where(self.ep_length > 0, np.where(leaves > 0, leaves, priorities.sums[0]), 0)
            priorities.refresh(0, leaves.size)
        self._is_adding = False

    def _spans(self, start: int, length: int) -> list[slice]:
        beyond = start + length - self.buffer_size
        return [slice(start, start + length)] if beyond <= 0 else [slice(start, self.buffer_size), slice(0, beyond)]

    def _evict(self, row: int) -> None:
        """Takes the oldest row out of its episodes, whose other steps stay in use."""
        if not any(lengths := self.ep_length[row].tolist()):
            return
        start = (row + 1) % self.buffer_size
        for index, length in enumerate(lengths):
            if length:
                self._finished_steps -= 1
                for span in self._spans(start, length - 1):
                    self.ep_start[span, index], self.ep_length[span, index] = start, length - 1
        self.ep_length[row] = 0
        if self._priority_trees is not None:
            self._priority_trees.assign(row * self.n_envs, (row + 1) * self.n_envs, 0)

    def _compute_episode_length(self, env_idx: int) -> None:
        """Ends this environment's episode with the newest step, and so lets it be sampled."""
        start = int(self._current_ep_start[env_idx])
        length = (self.pos - start - 1) % self.buffer_size + 1
        for span in self._spans(start, length):
            self.ep_length[span, env_idx] = length
            if (priorities := self._priority_trees) is not None:
                priorities.leaves.reshape(-1, self.n_envs)[span, env_idx] = priorities.sums[0]
                priorities.refresh(span.start * self.n_envs, span.stop * self.n_envs)
        self._finished_steps += length
        self._current_ep_start[env_idx] = self.pos

    def _rank_new_steps(self, priorities: Priorities) -> None:
        """A step gets its priority when its episode ends."""

    def end_episodes(self, envs: Sequence[int] | None = None) -> None:
        if self._is_adding:
            self._recount_episodes()
        super().end_episodes(envs)
        for index in np.flatnonzero(self._current_ep_start != self.pos).tolist():
            if envs is None or index in envs:
                self.dones[self.pos - 1, index] = 1
                self._compute_episode_length(index)

    def truncate_last_trajectory(self) -> None:
        """`end_episodes`, with a warning if any was in progress."""
        if (self._current_ep_start != self.pos).any():
            warnings.warn(
                "The last trajectory in the replay buffer will be truncated. If its environment is going to carry on "
                "from where it was, load the buffer with truncate_last_traj=False.",
                stacklevel=2,
            )
        self.end_episodes()

    def reset(self) -> None:
        super().reset()
        self.ep_length[:], self._current_ep_start[:], self._finished_steps = 0, 0, 0

    def _carry_over(self, old: Any, rows: np.ndarray, envs: np.ndarray) -> None:
        self._allocate_episodes()
        self.env, self.infos[: len(rows)] = old.env, old.infos[rows, envs]
        self.dones[self.timeouts != 0] = 1
        for index in range(self.n_envs):
            stops = (np.flatnonzero(self.dones[:, index]) + 1).tolist()
            for start, stop in zip([0, *stops], stops):
                self.ep_start[start:stop, index], self.ep_length[start:stop, index] = start, stop - start
        self._current_ep_start[:], self._finished_steps = self.pos, rows.size

    # Sampling

    def can_sample(self) -> bool:
        return self._finished_steps > 0

    def sampler(self) -> str:
        return "hindsight rewards come from the environment's compute_reward"

    def sample(self, batch_size: int, env: Any = None) -> Any:
        """A batch whose last `int(her_ratio * batch_size)` transitions are relabelled."""
        if not self.can_sample():
            raise RuntimeError("Unable to sample before the end of the first episode: hindsight needs a whole one.")
        if self._priority_trees is None:
            indices, weights = self._draw_finished(batch_size), None
        else:
            order = self._generator.permutation(batch_size)  # they come sorted by place, which must not decide the goal
            indices, weights = (drawn[order] for drawn in self._draw_by_priority(batch_size))
        rows, envs = np.divmod(indices, self.n_envs)
        kept = batch_size - int(self.her_ratio * batch_size)
        batch = self._get_real_samples(rows[:kept], envs[:kept], env)
        if kept < batch_size:
            relabelled = self._get_virtual_samples(rows[kept:], envs[kept:], env)
            pairs = zip(leaves_of(batch), leaves_of(relabelled), strict=True)
            batch = with_leaves(batch, [None if a is None or b is None else torch.cat((a, b)) for a, b in pairs])
        return self.checked(batch if weights is None else self._weighted(batch, indices, weights))

    def _draw_finished(self, count: int) -> np.ndarray:
        lengths = self.ep_length[: self.size()].ravel()
        indices, missing = np.zeros(count, np.int64), np.arange(count)
        for _ in range(32 if 2 * self._finished_steps >= len(lengths) else 0):  # this takes no pass over the buffer
            indices[missing] = self._below(len(lengths), len(missing))
            missing = missing[lengths[indices[missing]] == 0]
            if not len(missing):
                return indices
        finished = np.flatnonzero(lengths)
        return finished[self._below(len(finished), count)]

    def _get_real_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        """These transitions as they happened."""
        return self._finished(self._gathered(batch_indices, env_indices, env), env)

    def _get_virtual_samples(self, batch_indices: np.ndarray, env_indices: np.ndarray, env: Any = None) -> Any:
        """These transitions with new goals, and the rewards for those. Whether each is done stays as it was."""
        if self.env is None:
            raise RuntimeError("HER needs an environment to compute rewards: pass `env` on loading, or call set_env.")
        space = self.observation_space["desired_goal"]  # type: ignore[index]
        chosen = self._sample_goals(batch_indices, env_indices)
        goals = map_space(lambda leaf, goal: np.asarray(goal, leaf.dtype), space, chosen)
        batch = self._gathered(batch_indices, env_indices, env, lambda steps: self._rewards_for(goals, steps))
        for observations in (batch.observations, batch.next_observations):
            observations["desired_goal"] = map_leaves(lambda goal: torch.from_numpy(goal.copy()), goals)
        return self._finished(batch, env)

    def _rewards_for(self, goals: Any, steps: np.ndarray) -> np.ndarray:
        """The reward of each of `steps`, [batch, n_steps], under its row's goal."""
        places = np.divmod(steps.ravel(), self.n_envs)
        desired = map_leaves(lambda goal: goal.repeat(steps.shape[1], 0), goals)
        infos = np.empty(steps.size, object)
        infos[:] = [snapshot(info) for info in self.infos[places]] if self.copy_info_dict else [{} for _ in infos]
        (rewards,) = self.env.env_method("compute_reward", self._achieved(*places), desired, infos, indices=[0])
        rewards = np.array(rewards, np.float32)
        if rewards.size != steps.size:
            raise ValueError(
                f"compute_reward gave shape {rewards.shape} for a batch of {steps.size} goals. "
                "It must work on batches, and give one reward for each."
            )
        if not is_finite(rewards):  # here, since VecNormalize would clip an infinity
            row, env = (int(part[np.argmin(np.isfinite(rewards))]) for part in places)
            detail = f"the goal was relabelled for row {row} of the replay buffer"
            who = f"compute_reward, for a transition of env {env},"
            raise BadStepError("a reward that is not finite", env, detail=detail, who=who)
        return rewards

    def _achieved(self, rows: np.ndarray, envs: np.ndarray) -> Any:
        return map_leaves(lambda goals: goals[rows, envs], self.next_observations["achieved_goal"])

    def _sample_goals(self, batch_indices: np.ndarray, env_indices: np.ndarray) -> Any:
        """For each of these transitions, what was achieved by the step that the strategy picks."""
        start, length = self.ep_start[batch_indices, env_indices], self.ep_length[batch_indices, env_indices]
        earliest = {
            GoalSelectionStrategy.FUTURE: (batch_indices - start) % self.buffer_size,
            GoalSelectionStrategy.FINAL: length - 1,
            GoalSelectionStrategy.EPISODE: 0,
        }[_strategy(self.goal_selection_strategy)]
        chosen = start + earliest + self._below(length - earliest, len(start))
        return self._achieved(chosen % self.buffer_size, env_indices)
