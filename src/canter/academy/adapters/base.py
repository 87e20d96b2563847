"""What the worlds that wrap an environment share: gathering rows, and taking actions and parameters."""

import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Box

from canter.academy.actions import checked_answers
from canter.academy.parameters import Parameters, hand_over
from canter.academy.records import BrainRecord, BrainSpec, Decisions, Endings, Records, no_decisions, no_endings
from canter.academy.samplers import Sampler
from canter.academy.subclassing import LARGEST_REWARD, finite_number, whole_number
from canter.academy.world import World
from canter.envs.structure import leaves
from canter.envs.translation import Translator
from canter.experiment.errors import RunError


class Seat(NamedTuple):
    """An agent of an environment.

    :param key: what the environment knows it by.
    :param label: what an error calls it.
    """

    key: Any
    id: int
    brain: str
    team: int
    translator: Translator
    label: str
    group: int = 0


class _Row(NamedTuple):
    seat: Seat
    sensors: list[np.ndarray]
    reward: float
    mask: np.ndarray | None = None
    truncated: bool = False


class Adapter(World):
    """A subclass tells of its agents with `_ask` and `_end`.

    :ivar envs: the environments, which `close` closes.
    """

    def __init__(self, envs: list[Any]) -> None:
        self.envs = envs
        self._specs: dict[str, BrainSpec] = {}
        self._silent: Records = {}
        self._parameters = Parameters()
        self._deciding: dict[str, list[_Row]] = {}
        self._ending: dict[str, list[_Row]] = {}
        self._lost: dict[str, list[int]] = {}
        self._askers: dict[str, list[_Row]] = {}
        self._asked: dict[str, Decisions] = {}
        self._obstacle: str | None = "Call reset() before step()."
        self._is_closed = False

    @abstractmethod
    def _start(self, seed: int | None) -> None:
        """Resets every environment."""

    @abstractmethod
    def _advance(self, actions: list[tuple[Seat, Any]]) -> None:
        """Takes the actions, and resets an environment that is over."""

    @property
    def specs(self) -> Mapping[str, BrainSpec]:
        return self._specs

    def set_parameters(self, parameters: Mapping[str, Sampler | float]) -> None:
        """They are handed over now, and drawn anew before each episode."""
        self._parameters.set(parameters)
        try:
            for env in self.envs:
                hand_over(env, {name: self._parameters[name] for name in parameters})
        except RunError:
            for name in parameters:
                self._parameters.samplers.pop(name, None)
            raise

    def reset(self, *, seed: int | None = None, parameters: Mapping[str, Sampler | float] | None = None) -> Records:
        if self._is_closed:
            raise RunError("This world is closed.")
        self.set_parameters(parameters or {})
        if seed is not None:
            seed = whole_number(seed, "The seed")
            self._parameters = Parameters(self._parameters.samplers, seed)
        self._deciding, self._ending, self._lost = {}, {}, {}
        self._obstacle = "The last reset() did not finish. Call it again before step()."
        self._start(seed)
        return self._records()

    def step(self, actions: Any = None) -> Records:
        if self._obstacle:
            raise RunError(self._obstacle)
        answers = checked_answers(actions, self._asked, self._specs)
        self._obstacle = "The last step() did not finish. Call reset() to go on."
        self._advance(
            [
                (row.seat, row.seat.translator.action(answers[brain], index))
                for brain, rows in self._askers.items()
                for index, row in enumerate(rows)
            ]
        )
        return self._records()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed, self._obstacle = True, "This world is closed."
            for env in self.envs:
                env.close()

    def _reset_env(self, env: Any, seed: int | None) -> Any:
        if self._parameters.samplers:
            hand_over(env, self._parameters.draw())
        return env.reset(seed=seed)

    def _add_brain(self, name: str, translator: Translator) -> None:
        if any(isinstance(part, Box) and not part.is_bounded() for _, part in leaves(translator.action_space)):
            warnings.warn(
                f"The actions of {name} lack a bound, so it can reach only a range 2 wide, such as -1 to 1. "
                "Give the action space the bounds that you mean.",
                stacklevel=3,
            )
        spec = self._specs[name] = translator.spec
        self._silent[name] = BrainRecord(no_decisions(spec), no_endings(spec))

    def _ask(self, seat: Seat, observation: Any, reward: Any, info: Any, mask: Any = None) -> None:
        translator, who = seat.translator, seat.label
        sensors = translator.sensors(observation, who)
        row = _Row(seat, sensors, checked_reward(reward, who), translator.mask(observation, info, who, mask))
        self._deciding.setdefault(seat.brain, []).append(row)

    def _end(self, seat: Seat, observation: Any, reward: Any, terminated: Any) -> None:
        sensors = seat.translator.sensors(observation, seat.label)
        row = _Row(seat, sensors, checked_reward(reward, seat.label), None, not terminated)
        self._ending.setdefault(seat.brain, []).append(row)

    def _records(self) -> Records:
        records, self._asked = {}, {}
        for brain, silent in self._silent.items():
            decisions, endings, _ = silent
            if rows := self._deciding.get(brain):
                ids, observations, rewards, teams, groups = _columns(rows)
                masks = _masks(rows, sum(self._specs[brain].branches))
                decisions = Decisions(ids, observations, rewards, masks, teams, groups)
                self._asked[brain] = Decisions(ids.copy(), (), rewards, None if masks is None else masks.copy())
            if rows := self._ending.get(brain):
                ids, observations, rewards, teams, groups = _columns(rows)
                truncated = np.array([row.truncated for row in rows], bool)
                endings = Endings(ids, observations, rewards, truncated, teams, groups)
            records[brain] = BrainRecord(decisions, endings, tuple(self._lost.get(brain, ())))
        self._askers, self._deciding, self._ending, self._lost = self._deciding, {}, {}, {}
        self._obstacle = None
        return records


def checked_reward(reward: Any, who: str) -> float:
    if isinstance(reward, (float, int)) and -LARGEST_REWARD < reward < LARGEST_REWARD:
        return reward
    return finite_number(reward, f"The reward of {who}")


def _columns(rows: list[_Row]) -> tuple[np.ndarray, tuple[np.ndarray, ...], np.ndarray, Any, Any]:
    seats, sensors, rewards, _, _ = zip(*rows)
    teams, groups = [seat.team for seat in seats], [seat.group for seat in seats]
    return (
        np.array([seat.id for seat in seats], np.int64),
        tuple(map(np.array, zip(*sensors))),
        np.array(rewards, np.float32),
        np.array(teams, np.int64) if any(teams) else None,
        np.array(groups, np.int64) if any(groups) else None,
    )


def _masks(rows: list[_Row], options: int) -> np.ndarray | None:
    if not options:
        return None
    masks = np.ones((len(rows), options), bool)
    for index, row in enumerate(rows):
        if row.mask is not None:
            masks[index] = row.mask
    return masks
