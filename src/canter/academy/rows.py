"""What is kept about each agent of an Academy, and how its observations become the rows of a record."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.academy.records import Decisions, Endings
from canter.experiment.errors import RunError, described

if TYPE_CHECKING:
    from canter.academy.agent import Agent
    from canter.academy.brains import Brain
    from canter.academy.groups import AgentGroup
    from canter.academy.loop import Loop

GOES_ON, TRUNCATED, TERMINATED = range(3)
"""In order, so that the greater of two causes in one step is the one reported."""


@dataclass(slots=True)
class Sight:
    """One call of `collect_observations`. The vector is stacked."""

    brain: "Brain"
    vector: list[float]
    tables: list[np.ndarray]
    """Of each sensor before the vector."""


class Life:
    """The Academy's side of an agent, apart from the `Agent` so that a subclass may use any attribute names.

    :ivar loop: its Academy's, from when it joins until the end of the step in which it leaves.
    :ivar is_open: its brain has a decision of this episode, and is owed an ending.
    :ivar needs_reset: it is between two episodes.
    :ivar parting: what it saw as it left its brain, earlier in this step.
    :ivar vector: what `collect_observations` has added so far, and None at any other time.
    :ivar history: the stacked vector of its last decision.
    """

    def __init__(self, agent: "Agent") -> None:
        self.agent = agent
        self.id = -1
        self.brain: Any = None
        self.group: AgentGroup | None = None
        self.loop: Loop | None = None
        self.home: Loop | None = None
        self.is_present = False
        self.act: Callable[..., Any] = agent.agent_action
        self.takes_text = False
        self.wants_decision = False
        self.follows_ending = False
        self.vector: list[float] | None = None
        self.images: list[np.ndarray] = []
        self.entities: list[list[float]] = []
        self.goal: list[float] = []
        self.parameters: dict[str, Any] = {}
        self.end_episode()

    def __str__(self) -> str:
        return type(self.agent).__name__ + (f" (agent {self.id})" if self.id >= 0 else "")

    def end_episode(self) -> None:
        self.reward = self.group_reward = self.earlier_rewards = 0.0
        self.steps = 0
        self.ending = GOES_ON
        self.needs_reset = True
        self.forget_brain()

    def forget_brain(self) -> None:
        self.is_open = self.awaits_answer = self.wants_action = False
        self.parting: Sight | None = None
        self.action: Any = None
        self.text = self.text_action = ""
        self.history: list[float] | None = None
        self.forbidden: set[int] | None = None
        self.memory: Any = None

    @property
    def is_owed_ending(self) -> bool:
        return self.is_open or self.reward != 0 or self.group_reward != 0

    def look(self) -> Sight:
        brain, agent = self.brain, self.agent
        vector = self.vector = []
        images = self.images = []
        self.entities, self.goal = [], []
        try:
            if (returned := agent.collect_observations()) is not None:
                agent.add_vector_obs(returned)
        finally:
            self.vector = None
        if len(vector) != brain.vector_size:
            raise RunError(
                f"{self} added {len(vector)} numbers in collect_observations, "
                f"but its brain {brain.name} has vector_size={brain.vector_size}."
            )
        if len(images) != len(brain.cameras):
            raise RunError(
                f"{self} added {len(images)} images in collect_observations, "
                f"but its brain {brain.name} has cameras={list(brain.cameras)}."
            )
        if len(self.goal) != brain.goal_size:
            raise RunError(
                f"{self} added {len(self.goal)} numbers with add_goal_obs, "
                f"but its brain {brain.name} has goal_size={brain.goal_size}."
            )
        if brain.entities:
            most, size = brain.entities
            images.append(self._finite(self.entities + [[0.0] * size] * (most - len(self.entities)), "entities"))
        if brain.goal_size:
            images.append(self._finite(self.goal, "goal"))
        if brain.stacked > 1:
            size = len(vector)
            vector = (self.history[size:] if self.history else [0.0] * (size * (brain.stacked - 1))) + vector
        return Sight(brain, vector, images)

    def _finite(self, numbers: list[Any], sensor: str) -> np.ndarray:
        table = np.array(numbers, np.float32)
        if not np.isfinite(table).all():
            raise RunError(f"{self} observed a NaN or an infinity in its {sensor}. Observations must be finite.")
        return table


class LastRow(NamedTuple):
    life: Life
    sight: Sight
    reward: float
    group_reward: float
    truncated: bool
    team: int
    group: int


def take_decisions(brain: "Brain", lives: list[Life], sights: list[Sight], loop: "Loop") -> Decisions:
    """Clears whatever is for one decision only."""
    ids, rewards, teams = [], [], []
    masks = np.ones((len(lives), brain.options), bool) if brain.options else None
    has_groups = has_texts = False
    for row, life in enumerate(lives):
        ids.append(life.id)
        rewards.append(life.reward)
        teams.append(life.agent.team)
        life.earlier_rewards += life.reward
        life.reward = 0.0
        life.history = sights[row].vector
        life.is_open = life.awaits_answer = True
        life.wants_decision = False
        if life.forbidden and masks is not None:
            _forbid(masks[row], life)
        if life.group is not None or life.group_reward:
            has_groups = True
        if life.text:
            has_texts = True
    groups = group_rewards = texts = None
    if has_groups:
        groups = np.array([loop.group_id(life.group) for life in lives], np.int64)
        group_rewards = np.array([life.group_reward for life in lives], np.float32)
    if has_texts:
        texts = tuple(life.text for life in lives)
    if has_groups or has_texts:
        for life in lives:
            life.group_reward, life.text = 0.0, ""
    return Decisions(
        np.array(ids, np.int64),
        _observations(brain, lives, sights),
        np.array(rewards, np.float32),
        masks,
        np.array(teams, np.int64) if any(teams) else None,
        groups,
        group_rewards,
        texts,
    )


def _forbid(mask: np.ndarray, life: Life) -> None:
    forbidden, life.forbidden, start = life.forbidden or set(), None, 0
    for branch, size in enumerate(life.brain.spec.branches):
        if len(forbidden) >= size and forbidden.issuperset(range(start, start + size)):
            raise RunError(f"{life} masked all {size} options of branch {branch}. Leave one, if only to do nothing.")
        start += size
    for option in forbidden:
        mask[option] = False


def as_endings(brain: "Brain", rows: Sequence[LastRow]) -> Endings:
    lives, sights, rewards, group_rewards, truncated, teams, groups = zip(*rows)
    has_groups = any(groups) or any(group_rewards)
    return Endings(
        np.array([life.id for life in lives], np.int64),
        _observations(brain, lives, sights),
        np.array(rewards, np.float32),
        np.array(truncated, bool),
        np.array(teams, np.int64) if any(teams) else None,
        np.array(groups, np.int64) if has_groups else None,
        np.array(group_rewards, np.float32) if has_groups else None,
    )


def _observations(brain: "Brain", lives: Sequence[Life], sights: Sequence[Sight]) -> tuple[np.ndarray, ...]:
    tables = [np.array([sight.tables[index] for sight in sights]) for index in range(len(sights[0].tables))]
    if not brain.vector_size:
        return tuple(tables)
    vectors = np.array([sight.vector for sight in sights], np.float32)
    if np.count_nonzero(finite := np.isfinite(vectors)) != finite.size:
        row, column = np.argwhere(~finite)[0]
        raise RunError(
            f"{lives[row]} observed {sights[row].vector[column]} as number {column % brain.vector_size} of its vector, "
            "counting from 0. Observations must be finite."
        )
    return (*tables, vectors)


def as_numbers(value: Any, life: Life, method: str = "add_vector_obs") -> Sequence[float]:
    """A number, or any nesting of them, flattened."""
    if isinstance(value, (list, tuple)):
        try:
            if isinstance(sum(value, 0.0), float):  # the quickest way to tell that it holds only numbers
                return value
        except (TypeError, ValueError, OverflowError):
            pass
        return [number for part in value for number in as_numbers(part, life, method)]
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise RunError(f"{life} gave {method} something that is not numbers: {described(error)}.") from error
    if array.dtype.kind not in "fiub":
        raise RunError(f"{life} gave {method} a {type(value).__name__}. It takes a number, or a list or array.")
    return array.ravel().tolist()


def as_pixels(image: Any, camera: tuple[int, int, int], life: Life) -> np.ndarray:
    """A new uint8 `[channel, height, width]` array, for a camera of `(height, width, channels)`."""
    array = np.asarray(image)
    height, width, channels = camera
    if array.shape == camera:
        array = array.transpose(2, 0, 1)
    elif array.shape == (height, width) and channels == 1:
        array = array[None]
    elif array.shape != (channels, height, width):
        raise RunError(f"{life} added an image of shape {array.shape} for a camera of {camera}.")
    if array.dtype == np.uint8:
        return array.copy()
    top = 255 if array.dtype.kind in "iu" else 1
    if array.dtype.kind not in "fiub" or not (array.min() >= 0 and array.max() <= top + 1e-4):
        raise RunError(f"{life} added an image that is neither integers from 0 to 255 nor floats from 0 to 1.")
    return np.rint(array * (255 / top)).astype(np.uint8)
