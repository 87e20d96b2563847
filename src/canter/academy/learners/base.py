"""What training asks of one brain's algorithm."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from canter.academy.records import Actions
from canter.academy.settings.schema import BehaviorSettings

Report = Callable[[str, float], None]
"""Takes a TensorBoard tag, such as "Losses/Value Loss", and a value to be averaged under it."""


class Choice(NamedTuple):
    """For a batch of agents."""

    actions: Actions
    notes: tuple[np.ndarray, ...]
    """What the learner wants back in a `Segment`, such as the actions before clipping. Each is `[agent, ...]`."""
    memory: np.ndarray | None
    """float32 `[agent, memory_size]`, for each agent's next decision."""


class Mates(NamedTuple):
    """The other agents of a segment's group and brain. A place along `mate` is not always the same agent's."""

    present: np.ndarray
    """bool `[time + 1, mate]`. The rest is padding, of zeros. The last row has those with whom the group goes on."""
    observations: tuple[np.ndarray, ...]
    """For each sensor `[time + 1, mate, ...]`."""
    notes: np.ndarray
    """`[time, mate, ...]`: the first of the `notes` of each one's latest decision."""
    rewards: np.ndarray
    """float32 `[time]`: the sum of their own rewards. The last has any group reward that the agent has just missed."""


class Segment(NamedTuple):
    """Consecutive decisions of one agent within one episode: at least one, and at most `time_horizon`."""

    agent: int
    observations: tuple[np.ndarray, ...]
    """For each sensor `[time + 1, ...]`. The last row is where the last decision led."""
    masks: np.ndarray | None
    """bool `[time + 1, option]`; None only if the brain has no branches. After an episode's end all are allowed."""
    notes: tuple[np.ndarray, ...]
    """`[time, ...]`."""
    memories: np.ndarray | None
    """`[time, memory_size]`: what each decision was made from."""
    rewards: np.ndarray
    """float32 `[time]`: all that came between each decision and the next, the group's reward included."""
    starts_episode: bool
    terminated: bool
    """The episode is over, and its last observation is worth nothing."""
    ends_episode: bool
    """It is over or was cut short. If not, the agent's next segment goes on from this one's last observation."""
    mates: Mates | None = None
    """Only for a learner that `wants_mates`."""


class Learner(ABC):
    """A subclass is made by `cls(spec, settings, report, seed=, device=)`, from a `BrainSpec`.

    :ivar model: a canter model, without an environment.
    :ivar memory_size: the width of an agent's memory, which is all zeros when an episode starts. 0 for none.
    """

    model: Any
    settings: BehaviorSettings
    memory_size: int
    wants_mates = False

    @abstractmethod
    def decide(
        self, observations: tuple[np.ndarray, ...], masks: np.ndarray | None, memory: np.ndarray | None
    ) -> Choice:
        """For one or more agents. However their number changes, only a few programs are ever compiled."""

    @abstractmethod
    def take(self, segment: Segment) -> None:
        """Adds experience, and counts its decisions in `model.num_timesteps`."""

    @abstractmethod
    def update(self, progress: float) -> None:
        """Learns, if that is due. It is called after each exchange that gave a segment.

        :param progress: from 0 at the start of the run to 1 at `max_steps`.
        """

    @abstractmethod
    def save(self, path: Path, with_buffer: bool = False) -> None:
        """Writes the model's file. `with_buffer` asks for a replay buffer beside it, if the settings keep one."""

    @abstractmethod
    def load(self, path: Path, resume: bool) -> None:
        """Takes the networks of a file from `save`. `resume` takes the optimizers, counters and any buffer too."""
