"""What the agents of a brain see and do: the layout of ML-Agents, of an Academy and of a `.demo` file."""

import itertools
from collections.abc import Sequence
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
    """

    observations: tuple[ObservationSpec, ...]
    continuous: int = 0
    branches: tuple[int, ...] = ()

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

    def as_actions(self, actions: Any, rows: int) -> "Actions":
        """From a model's: a batch in the nesting of `action_space`, or a list with an action for each row."""
        continuous = discrete = actions
        if self.continuous and self.branches:
            continuous, discrete = actions if isinstance(actions, tuple) else zip(*actions)
        return Actions(
            _table(np.asarray(continuous, np.float32), rows, self.continuous) if self.continuous else None,
            _table(np.asarray(discrete), rows, len(self.branches)) if self.branches else None,
        )

    def outline(self, with_goals: bool = True) -> str:
        """All but the sensors' names, for a message."""
        seen = ", ".join(
            f"{each.dtype} {list(each.shape)}" + " (a goal)" * (each.is_goal and with_goals)
            for each in self.observations
        )
        return f"observations {seen}, {self.continuous} continuous actions and branches {list(self.branches)}"


def _table(actions: np.ndarray, rows: int, width: int) -> np.ndarray:
    if actions.size != rows * width or (rows > 1 and len(actions) != rows):
        raise ValueError(f"Expected actions of shape {(rows, width)}, not {actions.shape}.")
    return actions.reshape(rows, width)


def _one_or_tuple(parts: list[spaces.Space]) -> spaces.Space:
    return parts[0] if len(parts) == 1 else spaces.Tuple(parts)


class Actions(NamedTuple):
    """One for each row of the `Decisions` that they answer. A kind that the brain lacks is None."""

    continuous: np.ndarray | None = None
    """float32 `[agent, continuous]`."""
    discrete: np.ndarray | None = None
    """int64 `[agent, branch]`."""
    texts: tuple[str, ...] | None = None


def branch_starts(branches: Sequence[int]) -> list[int]:
    """Where each branch begins in a mask."""
    return [0, *itertools.accumulate(branches[:-1])]


def random_options(
    generator: np.random.Generator, branches: Sequence[int], rows: int, masks: np.ndarray | None
) -> np.ndarray:
    """int64 `[row, branch]`, uniform among the options that `masks`, `[row, option]`, allow."""
    scores = generator.random((rows, sum(branches))) + (0 if masks is None else masks)
    return np.stack(
        [part.argmax(1) for part in np.split(scores, branch_starts(branches)[1:], axis=1)], 1, dtype=np.int64
    )
