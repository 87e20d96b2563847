"""What a world and its brains tell each other. Every array has a row for each agent."""

from typing import NamedTuple

import numpy as np

from canter.envs.brain_spec import Actions as Actions
from canter.envs.brain_spec import BrainSpec as BrainSpec
from canter.envs.brain_spec import ObservationSpec as ObservationSpec


class Decisions(NamedTuple):
    """The agents that ask for an action. There may be none."""

    ids: np.ndarray
    """int64. An id lasts from one episode to the next, and no two agents of a world have the same."""
    observations: tuple[np.ndarray, ...]
    """An array for each sensor."""
    rewards: np.ndarray
    """float32: the sum since the agent's last row."""
    masks: np.ndarray | None = None
    """bool `[agent, option]`, with the branches end to end: true where allowed. None allows everything."""
    teams: np.ndarray | None = None
    """int64. None is team 0 for all."""
    groups: np.ndarray | None = None
    """int64, with 0 for no group. None is that for all."""
    group_rewards: np.ndarray | None = None
    texts: tuple[str, ...] | None = None
    actions: Actions | None = None
    """What a brain that is only watched has chosen. None if the brain is controlled."""


class Endings(NamedTuple):
    """The agents whose episodes have just ended, with their true last observations. The columns are `Decisions`'s."""

    ids: np.ndarray
    observations: tuple[np.ndarray, ...]
    rewards: np.ndarray
    truncated: np.ndarray
    """bool: the episode was cut short, and was still worth something."""
    teams: np.ndarray | None = None
    groups: np.ndarray | None = None
    group_rewards: np.ndarray | None = None


class BrainRecord(NamedTuple):
    """One brain's part of an exchange. `endings` come first: an agent in both has begun a new episode."""

    decisions: Decisions
    endings: Endings
    lost: tuple[int, ...] = ()
    """Agents whose episodes are gone without a last observation, as when a player has crashed."""


Records = dict[str, BrainRecord]
"""By brain. One with nothing to tell may be left out."""


def no_decisions(spec: BrainSpec) -> Decisions:
    masks = np.ones((0, sum(spec.branches)), bool) if spec.branches else None
    return Decisions(np.zeros(0, np.int64), _no_observations(spec), np.zeros(0, np.float32), masks)


def no_endings(spec: BrainSpec) -> Endings:
    return Endings(np.zeros(0, np.int64), _no_observations(spec), np.zeros(0, np.float32), np.zeros(0, bool))


def _no_observations(spec: BrainSpec) -> tuple[np.ndarray, ...]:
    return tuple(np.zeros((0, *each.shape), each.dtype) for each in spec.observations)


def total_rewards(rows: Decisions | Endings) -> np.ndarray:
    """Each agent's own and its group's."""
    return rows.rewards if rows.group_rewards is None else rows.rewards + rows.group_rewards
