"""The class that a user derives from to hold a game's agents, and to step them."""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import numpy as np

from canter.academy.actions import checked_answers
from canter.academy.agent import Agent
from canter.academy.brains import Brain, LearningBrain
from canter.academy.hub import BroadcastHub
from canter.academy.loop import Loop
from canter.academy.parameters import Parameters, like
from canter.academy.records import BrainSpec, Records
from canter.academy.rows import TERMINATED, TRUNCATED
from canter.academy.samplers import Sampler
from canter.academy.subclassing import check_hooks, finite_number, unassignable, whole_number
from canter.academy.window import Window, WindowClosed, as_frame
from canter.academy.world import Stat, World
from canter.experiment.errors import RunError, shown, suggestion

AnyAgent = TypeVar("AnyAgent", bound=Agent)
_AGGREGATIONS = ("mean", "latest", "sum", "histogram")
_KEPT_STATS = 100_000
"""A loop that never takes them must not fill the memory."""


class _State:
    """Apart from the `Academy`, so that a subclass may use any attribute names."""

    def __init__(self, academy: "Academy") -> None:
        self.loop = Loop(academy, functools.partial(_draw_parameters, academy))
        self.rng = np.random.default_rng(0)
        self.seed: int | None = None
        self.parameters = Parameters()
        self.defaults: dict[str, Any] = {}
        self.stats: deque[Stat] = deque(maxlen=_KEPT_STATS)
        self.window: Window | None = None
        self.is_initialized = self.was_reset = False
        self.obstacle: str | None = "Call reset() before step()."


class Academy(World):
    """Override `initialize_academy` to make brains and add agents. The settings may also be a subclass's attributes.

    :param agents: the first to join.
    :param reset_parameters: the numbers that a curriculum or a config may set, with their defaults.
    :param max_steps: the fixed steps after which every episode is cut short, and the Academy resets. 0 is never.
    :param seed: for the first `reset`, if that is given none.
    :ivar fixed_delta_time: the seconds that a fixed step lasts when it is shown.
    :ivar max_idle_steps: the fixed steps without any decision after which `step` gives up.
    :ivar rng: the generator that `reset(seed=...)` seeds. In `initialize_academy` it gives the same on every run.
    """

    max_steps: int = 0
    reset_parameters: dict[str, Any] = {}
    fixed_delta_time: float = 0.02
    max_idle_steps: int = 10_000
    rng: np.random.Generator
    _academy_state: _State

    def __new__(cls, *_: Any, **__: Any) -> Any:
        # Here, so that a subclass's `__init__` need not call ours, or may call it last.
        academy = super().__new__(cls)
        academy._academy_state = _State(academy)
        academy.rng = academy._academy_state.rng
        academy.reset_parameters = dict(cls.reset_parameters)
        return academy

    def __init__(
        self,
        agents: Iterable[Agent] = (),
        *,
        reset_parameters: Mapping[str, float] | None = None,
        max_steps: int | None = None,
        seed: int | None = None,
    ) -> None:
        self.reset_parameters.update(reset_parameters or {})
        if max_steps is not None:
            self.max_steps = max_steps
        self._academy_state.seed = seed
        for agent in [agents] if isinstance(agents, Agent) else agents:
            self.add_agent(agent)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        check_hooks(cls, Academy, {"initialize_academy": ("initialize",), "academy_reset": (), "academy_step": ()})

    def initialize_academy(self) -> None:
        """Called once, before the first reset."""

    def academy_reset(self) -> None:
        """Called on each reset of the whole Academy, with the reset parameters set, before any `agent_reset`."""

    def academy_step(self) -> None:
        """Called on each fixed step, before the agents act."""

    def render(self) -> Any:
        """Override it to return a picture, as an RGB array `[height, width, 3]` or a pygame Surface."""
        raise RunError(f"{type(self).__name__} has no picture to show. Give it a render method that returns one.")

    def add_agent(self, agent: AnyAgent) -> AnyAgent:
        """It starts an episode when this fixed step is over. Adding one that is here does nothing."""
        if not isinstance(agent, Agent):
            raise RunError(f"add_agent takes an instance of Agent, and not {shown(agent)}.")
        self._academy_state.loop.add(agent._agent_life)
        return agent

    def remove_agent(self, agent: Agent, *, truncated: bool = False) -> None:
        """Ends its episode with what it sees now, and with any reward that it gets until this fixed step is over."""
        self._academy_state.loop.remove(agent._agent_life, TRUNCATED if truncated else TERMINATED)

    @property
    def agents(self) -> tuple[Any, ...]:
        """Those that are here. Assigning a list adds and removes them."""
        return tuple(life.agent for life in _initialized(self).loop.members)

    @agents.setter
    def agents(self, agents: Iterable[Agent]) -> None:
        agents = list(agents)
        kept = set(map(id, agents))
        for life in list(self._academy_state.loop.members):
            if id(life.agent) not in kept:
                self.remove_agent(life.agent)
        for agent in agents:
            self.add_agent(agent)

    @property
    def broadcast_hub(self) -> BroadcastHub:
        return _initialized(self).loop.hub

    @unassignable
    def done(self, *, truncated: bool = False) -> None:
        """Ends every episode when this fixed step is over, and resets. `truncated` says that they were cut short."""
        loop = self._academy_state.loop
        loop.ending = max(loop.ending, TRUNCATED if truncated else TERMINATED)

    def get_step_count(self) -> int:
        """The fixed steps that are over since the Academy's last reset."""
        return self._academy_state.loop.steps

    def get_total_step_count(self) -> int:
        return self._academy_state.loop.total_steps

    def get_episode_count(self) -> int:
        """How often the Academy has been reset."""
        return self._academy_state.loop.episodes

    def add_stat(self, key: str, value: float, aggregation: str = "mean") -> None:
        """Has a number logged under the tag `key`, as the "mean", "latest", "sum" or "histogram" of each period's."""
        if aggregation not in _AGGREGATIONS:
            raise RunError(f"{shown(aggregation)} is no aggregation. {suggestion(str(aggregation), _AGGREGATIONS)}")
        stat = Stat(str(key), finite_number(value, f"The stat {key}"), aggregation)  # type: ignore[arg-type]
        self._academy_state.stats.append(stat)

    def take_stats(self) -> list[Stat]:
        stats = list(self._academy_state.stats)
        self._academy_state.stats.clear()
        return stats

    @property
    def specs(self) -> dict[str, BrainSpec]:
        return {name: brain.spec for name, brain in self.broadcast_hub.brains.items()}

    def is_controlled(self, brain: str) -> bool:
        return self.broadcast_hub.role(brain) == "controlled"

    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        """A sampler is drawn from anew before each reset of the Academy, and before each of a single agent."""
        state, known = _initialized(self), self.reset_parameters
        for name in parameters:
            if name not in known:
                advice = suggestion(str(name), known) if known else "List it, with a default, in reset_parameters."
                raise RunError(f"{type(self).__name__} has no reset parameter {shown(name)}. {advice}")
            finite_number(state.defaults.setdefault(name, known[name]), f"The default of the reset parameter {name}")
        state.parameters.set(parameters)
        known.update({name: like(name, state.defaults[name], state.parameters[name]) for name in parameters})

    def reset(self, *, seed: int | None = None, parameters: Mapping[str, Sampler | float] | None = None) -> Records:
        """If every agent decides on demand, the records may have no rows."""
        state = _initialized(self)
        self.set_parameters(parameters or {})
        if seed is None and not state.was_reset:
            seed = state.seed
        if seed is not None or not state.was_reset:
            seed = None if seed is None else whole_number(seed, "The seed")
            state.rng.bit_generator.state = np.random.PCG64(seed).state  # in place, since agents hold the generator
            state.parameters = Parameters(state.parameters.samplers, seed)
        state.was_reset, state.obstacle = True, "The last reset() did not finish. Call it again before step()."
        records = state.loop.reset(seed)
        state.obstacle = None
        return records

    def step(self, actions: Any = None) -> Records:
        """A brain with one kind of action may be given a plain array, and one brain alone needs no dict."""
        state = self._academy_state
        if state.obstacle:
            raise RunError(state.obstacle)
        loop = state.loop
        loop.answer(checked_answers(actions, loop.asked, self.specs))
        for _ in range(int(self.max_idle_steps)):
            if (records := _fixed_step(self)) is not None:
                return records
        cause = "Its agents wait for request_decision()" if loop.members else "It has no agents: see add_agent"
        raise RunError(
            f"No agent of {type(self).__name__} asked for a decision in {self.max_idle_steps:,} fixed steps. {cause}. "
            "If such a pause is meant, raise max_idle_steps."
        )

    @property
    def can_render(self) -> bool:
        return type(self).render is not Academy.render

    def picture(self) -> np.ndarray:
        """What `render` draws, as uint8 `[height, width, 3]`."""
        if not self._academy_state.was_reset:
            raise RunError("Call reset() before picture().")
        return as_frame(self.render())

    def show(self, time_scale: float = 1.0) -> None:
        """From now on draws the game in a window, and steps no faster than `time_scale` times real speed."""
        if not self.can_render:
            self.render()
        if not time_scale > 0:
            raise RunError(f"time_scale must be above 0, and not {shown(time_scale)}.")
        self._academy_state.window = Window(type(self).__name__, self.fixed_delta_time / time_scale)

    def play(
        self,
        models: Mapping[str, Any] | None = None,
        *,
        steps: int | None = None,
        time_scale: float = 1.0,
        seed: int | None = None,
    ) -> None:
        """Resets, and runs in a window until that is closed or Escape is pressed. No brain may be controlled.

        :param models: a model or its file for each `LearningBrain` that has none yet, by name.
        :param steps: the most fixed steps to run.
        """
        state = _initialized(self)
        for name, model in (models or {}).items():
            brain: Brain = self.broadcast_hub[name]
            if not isinstance(brain, LearningBrain):
                raise RunError(f"{name} is a {type(brain).__name__}, which takes no model.")
            brain.model = model
            self.broadcast_hub.watch(brain)
        self.show(time_scale)
        try:
            self.reset(seed=seed)
            for _ in itertools.count() if steps is None else range(steps):
                for name in state.loop.asked:
                    raise RunError(f"Nothing decides for {name}. Give it a model, as in play({{{name!r}: file}}).")
                _fixed_step(self)
        except WindowClosed:
            pass
        finally:
            _close_window(state)

    def close(self) -> None:
        _close_window(self._academy_state)
        self._academy_state.obstacle = "The Academy is closed. Call reset() to use it again."


def _initialized(academy: Academy) -> _State:
    state = academy._academy_state
    if not state.is_initialized:
        state.is_initialized = True  # first, since the hook may itself use what calls this
        try:
            academy.initialize_academy()
        except BaseException:
            state.is_initialized = False
            raise
    return state


def _fixed_step(academy: Academy) -> Records | None:
    state = academy._academy_state
    state.obstacle = "The last step() did not finish. Call reset() to go on."
    if state.window is not None:
        state.window.show(academy.picture)
    state.loop.fixed_step()
    records = state.loop.exchange()
    state.obstacle = None
    return records


def _draw_parameters(academy: Academy) -> None:
    state = academy._academy_state
    if state.parameters.samplers:
        for name, value in state.parameters.draw().items():
            academy.reset_parameters[name] = like(name, state.defaults[name], value)


def _close_window(state: _State) -> None:
    if state.window is not None:
        state.window.close()
        state.window = None
