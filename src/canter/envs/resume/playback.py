"""Playing a stretch of an environment's tape again, and comparing what it returns with what it returned then."""

from typing import Any

import numpy as np

from canter.envs.resume.copies import put_copy
from canter.envs.resume.draws import write_words
from canter.envs.resume.journal import Journal, Mark, appearance
from canter.envs.resume.simulators import set_free_nodes, when_world_is_emptied
from canter.envs.resume.survey import Survey
from canter.envs.resume.tape import DRAW, GAP, LOOK, RESET, STEP, Position, Tape, reward_number


class Diverged(Exception):
    """The environment did not do what the tape says. The message completes a sentence about it."""


class Player:
    def __init__(self, journal: Journal, tape: Tape) -> None:
        self.journal, self.tape, self.layers = journal, tape, journal.layers

    def play_from(self, mark: Mark, stop: Position) -> None:
        if Survey(self.layers).sealed and is_unstarted(self.layers):
            self.journal.methods[RESET]()  # so that there are objects for the copy's attributes to go into
        put_copy(self.layers, mark.copy, None)

        def order_nodes(world: Any) -> None:
            if mark.free_nodes is not None:
                set_free_nodes(world, mark.free_nodes)

        with when_world_is_emptied(self.layers[-1], order_nodes):
            self.play(mark.start, stop)

    def play(self, start: Position, stop: Position, unplayed: Position | None = None) -> None:
        """:param unplayed: where to begin, if the environment has already made the calls between `start` and this."""
        methods, words = self.journal.methods, dict[str, np.ndarray]()
        for name, arguments in self.tape.read(start, unplayed or start):
            if name == DRAW:
                _advance(words, *arguments)
        start = unplayed or start
        expected, steps = iter(self.tape.results[start[1] : stop[1]]), 0
        latest: Any = None
        for name, arguments in self.tape.read(start, stop):
            if name == STEP:
                latest, steps = methods[STEP](arguments), steps + 1
                _compare(reward_number(latest[1]), next(expected), "reward", steps)
            elif name == RESET:
                latest = methods[RESET](**arguments or {})
            elif name == LOOK:
                then = next(expected)
                _compare(then if latest is None else appearance(latest), then, "observation", steps)
            elif name == DRAW:
                write_words(arguments[0], _advance(words, *arguments))
            elif name == GAP:
                raise Diverged("was given an action or options that are not plain data")
            else:
                self._call(name, *arguments or ((), {}))

    def _call(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if name.startswith("__") and (name != "__setattr__" or args[0].startswith("__")):
            return  # Python's own machinery is not for a file to call
        self.journal.env.get_wrapper_attr(name)(*args, **kwargs)


def is_unstarted(layers: list[Any]) -> bool:
    """Whether a wrapper knows that no episode is under way."""
    return any(vars(layer).get("_has_reset") is False or vars(layer).get("needs_reset") is True for layer in layers)


def _advance(words: dict[str, np.ndarray], generator: str, places: Any, values: np.ndarray) -> np.ndarray:
    if places is None:
        words[generator] = values
    else:
        words[generator][places] = values
    return words[generator]


def _compare(now: float, then: float, what: str, steps: int) -> None:
    if now != then and (now == now or then == then):
        moment = f"after {steps:,} of its steps were played again" if steps else "when its reset was repeated"
        raise Diverged(f"gave another {what} {moment}, so it depends on more than its seed, attributes and actions")
