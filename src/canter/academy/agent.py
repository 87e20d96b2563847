"""The class that a user derives from to give a game an actor."""

import operator
from collections.abc import Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from canter.academy.brains import Brain
from canter.academy.rows import TERMINATED, TRUNCATED, Life, as_numbers, as_pixels
from canter.academy.subclassing import LARGEST_REWARD, check_hooks, finite_number, unassignable
from canter.experiment.errors import RunError, shown

if TYPE_CHECKING:
    from canter.academy.groups import AgentGroup

_OTHER_NAMES = {
    "initialize_agent": ("initialize", "Initialize"),
    "agent_reset": ("on_episode_begin", "OnEpisodeBegin"),
    "collect_observations": ("collect_obs",),
    "agent_action": ("on_action_received", "OnActionReceived"),
    "agent_on_done": (),
}


class MixedAction(NamedTuple):
    """What `agent_action` gets from a brain that has both kinds."""

    continuous: np.ndarray
    discrete: np.ndarray

    def copy(self) -> "MixedAction":
        return MixedAction(self.continuous.copy(), self.discrete.copy())


class Agent:
    """Override `collect_observations` and `agent_action`, and usually `agent_reset`.

    The settings are attributes, so a subclass may give them in its body, and they may be changed at any time.

    :param brain: decides for it. Any number of agents share one.
    :param max_step: the fixed steps after which an episode is cut short. 0 is never.
    :param decision_frequency: the fixed steps from one decision to the next, over which an action is repeated.
    :param on_demand: decide and act only after `request_decision` or `request_action`.
    :param reset_on_done: if false, the agent leaves when its episode ends.
    :param team: a number for the records' `teams`.
    :param group: the `AgentGroup` whose reward it shares.
    :ivar academy: the one that it has joined.
    """

    max_step: int = 0
    decision_frequency: int = 1
    on_demand: bool = False
    reset_on_done: bool = True
    team: int = 0
    academy: Any = None
    _agent_life: Life
    _first_brain: Brain | None = None

    def __new__(cls, *_: Any, **__: Any) -> Any:
        # Here, so that a subclass's `__init__` need not call ours, or may call it last.
        agent = super().__new__(cls)
        object.__setattr__(agent, "_agent_life", Life(agent))
        agent._agent_life.brain = cls._first_brain
        return agent

    def __init__(
        self,
        brain: Brain | None = None,
        *,
        max_step: int | None = None,
        decision_frequency: int | None = None,
        on_demand: bool | None = None,
        reset_on_done: bool | None = None,
        team: int | None = None,
        group: "AgentGroup | None" = None,
    ) -> None:
        settings = {
            "max_step": max_step,
            "decision_frequency": decision_frequency,
            "on_demand": on_demand,
            "reset_on_done": reset_on_done,
            "team": team,
        }
        for name, value in settings.items():
            if value is not None:
                setattr(self, name, value)
        if brain is not None:
            self.give_brain(brain)
        if group is not None:
            group.add(self)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_hooks(cls, Agent, _OTHER_NAMES)
        if isinstance(brain := vars(cls).get("brain"), Brain):  # it would hide the property
            cls._first_brain = brain
            delattr(cls, "brain")

    def initialize_agent(self) -> None:
        """Called when it joins an Academy."""

    def agent_reset(self) -> None:
        """Called at the start of each episode."""

    def collect_observations(self) -> Any:
        """Called before each decision and at an episode's end, to add what it sees. It may also return a vector."""

    def agent_action(self, vector_action: Any, text_action: str) -> None:
        """Called on each fixed step. An override may leave out `text_action`.

        :param vector_action: floats from -1 to 1, or an integer for each branch, or a `MixedAction` of the two.
        """

    def agent_on_done(self) -> None:
        """Called when it has left because `reset_on_done` is false."""

    def add_vector_obs(self, value: Any, size: int | None = None) -> None:
        """Adds a number, a bool, or a list or array of them. With `size`, the one-hot code of the index `value`."""
        life = self._agent_life
        vector = life.vector
        if vector is None:
            raise RunError(f"{life} called add_vector_obs outside collect_observations.")
        if size is not None:
            vector += _one_hot(value, size, life)
        elif isinstance(value, (float, int)):
            vector.append(value)
        elif type(value) is np.ndarray and value.ndim == 1 and value.dtype.kind == "f":
            vector += value.tolist()
        else:
            vector += as_numbers(value, life)

    def add_visual_obs(self, image: Any) -> None:
        """Adds the picture of the brain's next camera: `[height, width, channel]`, as uint8 or as floats up to 1."""
        life = self._agent_life
        if life.vector is None:
            raise RunError(f"{life} called add_visual_obs outside collect_observations.")
        cameras = life.brain.cameras
        if len(life.images) == len(cameras):
            raise RunError(f"{life} added more images than its brain {life.brain.name} has cameras ({len(cameras)}).")
        life.images.append(as_pixels(image, cameras[len(life.images)], life))

    def add_entity_obs(self, value: Any) -> None:
        """Adds one thing, as a list or array of numbers, to the brain's list of `entities`."""
        life = self._agent_life
        if life.vector is None:
            raise RunError(f"{life} called add_entity_obs outside collect_observations.")
        numbers, (most, size) = list(as_numbers(value, life, "add_entity_obs")), life.brain.entities or (0, 0)
        if len(life.entities) == most or len(numbers) != size:
            raise RunError(
                f"{life} added {len(numbers)} numbers as entity {len(life.entities) + 1}, "
                f"but its brain {life.brain.name} has entities={life.brain.entities}."
            )
        life.entities.append(numbers)

    def add_goal_obs(self, value: Any, size: int | None = None) -> None:
        """As `add_vector_obs`, for the `goal_size` numbers that say what it is to do."""
        life = self._agent_life
        if life.vector is None:
            raise RunError(f"{life} called add_goal_obs outside collect_observations.")
        life.goal += as_numbers(value, life, "add_goal_obs") if size is None else _one_hot(value, size, life, "goal")

    def set_text_obs(self, text: str) -> None:
        """Sends text with the next decision. A heuristic or your own loop can read it; the trainers do not."""
        if not isinstance(text, str):
            raise RunError(f"{self._agent_life} gave set_text_obs {shown(text)}, which is not a string.")
        self._agent_life.text = text

    def set_action_mask(self, branch: Any, indices: Any = None) -> None:
        """Forbids these options of a branch for the next decision. One argument alone is options of branch 0."""
        life = self._agent_life
        if indices is None:
            branch, indices = 0, branch
        branches = life.brain.spec.branches if life.brain else ()
        if not isinstance(branch, (int, np.integer)) or not 0 <= branch < len(branches):
            raise RunError(
                f"{life} masked branch {shown(branch)}, but its brain has {len(branches)} discrete branches."
            )
        start, size = sum(branches[:branch]), branches[branch]
        if life.forbidden is None:
            life.forbidden = set()
        for index in indices if isinstance(indices, Iterable) else [indices]:
            if isinstance(index, bool) or not isinstance(index, (int, np.integer)) or not 0 <= index < size:
                raise RunError(
                    f"{life} gave set_action_mask {shown(index)}. "
                    f"It takes the indices to forbid, which for branch {branch} are from 0 to {size - 1}."
                )
            life.forbidden.add(start + int(index))

    def add_reward(self, reward: float) -> None:
        """Adds to what it has earned since its last decision."""
        life = self._agent_life
        if isinstance(reward, (float, int)) and -LARGEST_REWARD < reward < LARGEST_REWARD and life.loop is not None:
            life.reward += reward
        else:
            life.reward += _checked_reward(reward, life)

    def set_reward(self, reward: float) -> None:
        """Replaces all that it has earned since its last decision."""
        self._agent_life.reward = _checked_reward(reward, self._agent_life)

    @unassignable
    def done(self, *, truncated: bool = False) -> None:
        """Ends the episode when this fixed step is over. `truncated` says that it was only cut short."""
        life = self._agent_life
        if life.loop is not None:
            life.loop.end(life, TRUNCATED if truncated else TERMINATED)

    def request_decision(self) -> None:
        """Has it decide when this fixed step is over, and act on the next."""
        self._agent_life.wants_decision = True

    def request_action(self) -> None:
        """Has an on-demand agent repeat its last action, if it has had one in this episode."""
        self._agent_life.wants_action = True

    def give_brain(self, brain: Brain) -> None:
        """Changes its brain. The episode goes on, though the old brain's records show it as cut short here."""
        life = self._agent_life
        if not isinstance(brain, Brain):
            raise RunError(f"{life} needs a LearningBrain, HeuristicBrain or PlayerBrain, and not {shown(brain)}.")
        if brain is not life.brain:
            if life.loop is not None:
                life.loop.change_brain(life, brain)
            life.brain = brain

    def leave(self, *, truncated: bool = False) -> None:
        """`academy.remove_agent(self)`."""
        if (loop := self._agent_life.loop) is not None:
            loop.remove(self._agent_life, TRUNCATED if truncated else TERMINATED)

    def add_stat(self, key: str, value: float, aggregation: str = "mean") -> None:
        """`academy.add_stat`."""
        self._joined().add_stat(key, value, aggregation)

    def is_done(self) -> bool:
        """Whether its episode is ending in this step, or it has left."""
        life = self._agent_life
        return bool(life.ending) or (life.home is not None and not life.is_present)

    def get_reward(self) -> float:
        """Since its last decision."""
        return self._agent_life.reward

    def get_cumulative_reward(self) -> float:
        """Its own in this episode, without its group's."""
        return self._agent_life.earlier_rewards + self._agent_life.reward

    def get_step_count(self) -> int:
        """The fixed steps that are over in this episode."""
        return self._agent_life.steps

    @property
    def brain(self) -> Any:
        return self._agent_life.brain

    @brain.setter
    def brain(self, brain: Brain) -> None:
        self.give_brain(brain)

    @property
    def group(self) -> "AgentGroup | None":
        return self._agent_life.group

    @group.setter
    def group(self, group: "AgentGroup | None") -> None:
        if group is not None:
            group.add(self)
        elif self.group is not None:
            self.group.remove(self)

    @property
    def agent_id(self) -> int:
        """Its id in the records, or -1 before it joins."""
        return self._agent_life.id

    @property
    def reset_parameters(self) -> dict[str, Any]:
        """The Academy's, as they were drawn for this agent's episode."""
        life = self._agent_life
        return self._joined().reset_parameters if life.needs_reset else life.parameters

    @cached_property
    def rng(self) -> np.random.Generator:
        """The Academy's generator, which `reset(seed=...)` seeds."""
        return self._joined().rng

    def _joined(self) -> Any:
        if (home := self._agent_life.home) is None:
            raise RunError(f"{self._agent_life} has not joined an Academy yet. Do this in initialize_agent or later.")
        return home.academy


def _checked_reward(reward: Any, life: Life) -> float:
    if life.loop is None and life.home is not None:
        raise RunError(f"{life} has left, so this reward would be lost. Reward only those in academy.agents.")
    if type(reward) is float and -LARGEST_REWARD < reward < LARGEST_REWARD:
        return reward
    return finite_number(reward, f"A reward of {life}")


def _one_hot(index: Any, size: Any, life: Life, kind: str = "vector") -> list[float]:
    try:
        if 0 <= operator.index(index) < operator.index(size):
            code = [0.0] * size
            code[index] = 1.0
            return code
    except TypeError:
        pass
    raise RunError(
        f"{life} called add_{kind}_obs({shown(index)}, {shown(size)}). Two arguments are an index and a greater size, "
        "for a one-hot code. For several numbers, pass a list."
    )
