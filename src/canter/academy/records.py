"""What a world and its brains tell each other. Every array has a row for each agent."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
from gymnasium import spaces


@dataclass(frozen=True)
class ObservationSpec:
    """One sensor.

    :param shape: one axis is a vector, two a list of entities padded with rows of zeros, and three an image,
        `[channel, height, width]`.
    :param dtype: "uint8" is for images alone, where 255 stands for 1.0.
    :param is_goal: whether it says what the agent is to do, and not how the world is.
    """

    shape: tuple[int, ...]
    name: str = ""
    dtype: Literal["float32", "uint8"] = "float32"
    is_goal: bool = False

    @property
    def space(self) -> spaces.Box:
        if self.dtype == "uint8":
            return spaces.Box(0, 255, self.shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, self.shape, np.float32)


@dataclass(frozen=True)
class BrainSpec:
    """What the agents of one brain see and do.

    :param continuous: how many numbers an action has, each from -1 to 1.
    :param branches: how many options each of its discrete choices has.
    :param channels_last: whether the game feeds an ONNX file `[height, width, channel]` images. Records never do.
    """

    observations: tuple[ObservationSpec, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()
    channels_last: bool = False

    @property
    def observation_space(self) -> spaces.Space:
        """The one sensor's Box, or a Tuple of several."""
        return _one_or_tuple([each.space for each in self.observations])

    @property
    def action_space(self) -> spaces.Space:
        """A Box, a MultiDiscrete, or a Tuple of the two."""
        parts: list[spaces.Space] = [spaces.Box(-1, 1, (self.continuous,), np.float32)] if self.continuous else []
        return _one_or_tuple([*parts, spaces.MultiDiscrete(list(self.branches))] if self.branches else parts)

    def as_observation(self, sensors: tuple[np.ndarray, ...]) -> Any:
        """A record's arrays, as a model with `observation_space` takes them."""
        return sensors[0] if len(sensors) == 1 else sensors


def _one_or_tuple(parts: list[spaces.Space]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)


class Actions(NamedTuple):
    """One for each row of the `Decisions` that they answer. A kind that the brain lacks is None."""

    continuous: np.ndarray | None = None
    """float32 `[agent, continuous]`."""
    discrete: np.ndarray | None = None
    """int64 `[agent, branch]`."""
    texts: tuple[str, ...] | None = None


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
