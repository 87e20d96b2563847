"""Counting episodes. Each that is begun is played to its end: taking the first to finish would favour short ones."""

from typing import Any

import numpy as np


class Tally:
    """Counts each environment's episodes against its share. An evaluation's callback sees these attributes by name."""

    def __init__(self, n_envs: int, n_episodes: int, monitored: bool) -> None:
        share, left_over = divmod(int(n_episodes), n_envs)
        self.episode_count_targets = share + (np.arange(n_envs) >= n_envs - left_over)
        self.episode_counts = np.zeros(n_envs, int)
        self.current_rewards = np.zeros(n_envs)
        self.current_lengths = np.zeros(n_envs, int)
        self.episode_rewards: list[float] = []
        self.episode_lengths: list[int] = []
        self.is_monitor_wrapped = monitored

    def waiting(self) -> list[int]:
        return (self.episode_counts < self.episode_count_targets).nonzero()[0].tolist()

    def add_step(self, i: int, reward: float) -> None:
        self.current_rewards[i] += reward
        self.current_lengths[i] += 1

    def end_episode(self, i: int, info: dict[str, Any]) -> None:
        own = {"r": self.current_rewards[i], "l": self.current_lengths[i]}
        self.current_rewards[i] = self.current_lengths[i] = 0
        # A `done` that the monitor did not see is a wrapper's, such as a lost life in Atari: the episode goes on.
        episode = info.get("episode") if self.is_monitor_wrapped else own
        if episode is not None:
            self.episode_rewards.append(float(episode["r"]))
            self.episode_lengths.append(int(episode["l"]))
            self.episode_counts[i] += 1


class OpenTally(Tally):
    """A tally with no shares set beforehand: an environment that finishes takes on another episode, if any is left."""

    def __init__(self, n_envs: int, n_episodes: int, monitored: bool) -> None:
        super().__init__(n_envs, 0, monitored)
        self.episode_count_targets[:n_episodes] = 1
        self.unassigned = max(n_episodes - n_envs, 0)

    def assign(self, idle: list[int]) -> None:
        """If there are too few episodes for all of these environments, the last ones get them, as in Tianshou."""
        takers = idle[max(len(idle) - self.unassigned, 0) :]
        self.episode_count_targets[takers] += 1
        self.unassigned -= len(takers)
