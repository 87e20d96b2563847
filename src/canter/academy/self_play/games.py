"""One copy of a PettingZoo game, in which a model has one seat."""

from typing import Any

import numpy as np

from canter.academy.adapters.pettingzoo import PettingZooWorld
from canter.academy.records import Actions, BrainRecord, Decisions
from canter.experiment.errors import RunError

BRAIN = "player"


class Game(PettingZooWorld):
    """The model moves one seat along for each new game.

    :ivar asking: those who are to move.
    :ivar row: the model's among them, if it is.
    :ivar moves: the model's in this game.
    :ivar ending: once the model's game is over, its last observations, reward, moves, and whether it was cut short.
    :ivar memories: the opponents', by agent.
    """

    asking: Decisions

    def __init__(self, env: Any, seat: int) -> None:
        super().__init__(env, brains=BRAIN)
        self.seats = len(self._seats)
        if self.seats < 2:
            raise RunError(f"Self-play needs a game that lists two or more possible_agents, and not {self.seats}.")
        self.seat, self.moves, self._is_new = seat % self.seats, 0, False
        self.row: int | None = None
        self.ending: tuple[tuple[np.ndarray, ...], float, int, bool] | None = None
        self.memories: dict[int, tuple[np.ndarray, ...]] = {}
        self.seen: tuple[np.ndarray, ...] = ()
        """What the model saw when it was last to move."""

    def start(self, seed: int | None = None) -> None:
        self._deal(self.reset(seed=seed)[BRAIN])

    def play(self, actions: Actions) -> None:
        self.moves += self.row is not None
        record = self.step({BRAIN: actions})[BRAIN]
        if is_over := self.moves > 0 and (self.seat in record.endings.ids or self.seat in record.lost):
            self.ending = self._ending_in(record)
        if is_over or self._is_new:
            self.seat = (self.seat + 1) % self.seats
            self._deal(record if self._is_new else self.reset()[BRAIN])  # nobody needs to see the others finish
        else:
            self._ask_next(record.decisions)

    def _begin(self, seed: int | None) -> None:
        super()._begin(seed)
        self._is_new = True

    def _deal(self, record: BrainRecord) -> None:
        self.moves, self._is_new, self.memories = 0, False, {}
        self._ask_next(record.decisions)

    def _ask_next(self, decisions: Decisions) -> None:
        agents = decisions.ids.tolist()
        self.asking, self.row = decisions, agents.index(self.seat) if self.seat in agents else None
        if self.row is not None:
            self.seen = tuple([sensor[self.row] for sensor in decisions.observations])

    def _ending_in(self, record: BrainRecord) -> tuple[tuple[np.ndarray, ...], float, int, bool]:
        if self.seat in record.lost:
            return self.seen, 0.0, self.moves, True
        endings, row = record.endings, record.endings.ids.tolist().index(self.seat)
        last = tuple([sensor[row] for sensor in endings.observations])
        return last, float(endings.rewards[row]), self.moves, bool(endings.truncated[row])
