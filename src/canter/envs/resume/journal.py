"""The journal of one environment: copies of it from a few moments, and a tape of all that it was asked since."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from canter.envs.calls import JOURNAL
from canter.envs.resume.copies import Copy, take_copy
from canter.envs.resume.draws import GENERATORS, difference, read_words
from canter.envs.resume.outside import fingerprints
from canter.envs.resume.simulators import free_nodes, is_box2d, is_emulator, when_world_is_emptied
from canter.envs.resume.survey import Survey, layers_of
from canter.envs.resume.tape import (
    DRAW,
    GAP,
    LOOK,
    NUMBERS,
    RESET,
    STEP,
    Position,
    Tape,
    code_of,
    digest,
    reward_number,
)

LOOK_EVERY = 128
"""Steps between two checksums of the observation. Every reward is kept."""
PAUSE = 300
"""Marks wait this many times as long as the last took, which bounds their share of the run."""
SHORT_TAPE = 128 << 10
LONG_TAPE = 32 << 20
"""Bytes for all the environments of a VecEnv together, where nothing shorter would do."""
SHORT_HISTORY_S, LONG_HISTORY_S = 10.0, 600.0
"""For how much of a run an environment is played again from its very start: longer if it may hide state."""
_ARRAY = np.ndarray  # looking it up in NumPy takes 40 ns
_PROBED = {STEP: 32, RESET: 8}
"""How many of the first calls are watched for draws from the process's generators."""
_PURE = frozenset({"compute_reward", "compute_terminated", "compute_truncated"})
"""Hindsight replay calls these with whole batches, and Gymnasium's goal API has them change nothing."""


@dataclasses.dataclass
class Mark:
    """A copy of the environment from just before the call at `start`, whose results are in by `checked`."""

    copy: Copy
    start: Position
    checked: Position
    free_nodes: np.ndarray | None = None


class Journal:
    """Takes the place of `step` and `reset` on the outermost wrapper.

    `marks` has up to three: "origin" from when the journal began, "episode" from before a recent reset, and "step"
    from before a recent step. The tape starts at the earliest.

    :param share: how many environments divide the allowance of time and memory.
    """

    def __init__(self, env: Any, share: int) -> None:
        self.env, self.share, self.layers = env, share, layers_of(env)
        self.covers_own_methods = STEP in vars(env) or RESET in vars(env)
        self.methods: dict[str, Callable[..., Any]] = {STEP: env.step, RESET: env.reset}
        self._step = env.step
        self.is_busy = False
        self.doubts: set[str] = set()
        """What may carry state from one episode to the next, and is in no copy."""
        with contextlib.suppress(AttributeError):
            _ = self.layers[-1].np_random  # or an unseeded one would be made after the first copy
        self._fingerprints = fingerprints(Survey(self.layers))
        self.begin()
        vars(env).update({JOURNAL: self, STEP: self.step, RESET: self.reset})

    def begin(self) -> None:
        """Forgets the past."""
        self._use(Tape(), {}, 0.0)
        self.marks["origin"] = Mark(take_copy(self.layers, self.look_around(), None), (0, 0), (0, 0))

    def _use(self, tape: Tape, marks: dict[str, Mark], age: float) -> None:
        self.tape, self.marks, self._began = tape, marks, time.monotonic() - age
        self._calls, self._results = tape.calls, tape.results
        self._latest: Any = None
        self._probes = dict(_PROBED)
        self._draws: dict[str, set[str]] = {}
        self._words: dict[str, np.ndarray] = {}
        self._quick_steps, self._next_mark, self._wants_episode = 0, 0.0, True
        self._kind: Any = None
        self._dtype: Any = None
        self._shape, self._code = (), b""

    def as_data(self) -> dict[str, Any]:
        self._look()
        return {
            "tape": self.tape.as_data(),
            "marks": {name: dict(vars(mark)) for name, mark in self.marks.items()},
            "doubts": sorted(self.doubts),
            "age": time.monotonic() - self._began,
        }

    def go_on_from(self, data: dict[str, Any]) -> None:
        """Takes over the journal of the process before, so that this one can be resumed in its turn."""
        marks = {name: Mark(**fields) for name, fields in data["marks"].items()}
        self._use(Tape.from_data(data["tape"]), marks, data["age"])
        self.doubts.update(data["doubts"])
        self.look_around()

    def look_around(self) -> Survey:
        survey = Survey(self.layers)
        now = fingerprints(survey)
        self.doubts.update(
            name for name, value in now.items() if value is None or value != self._fingerprints.get(name)
        )
        self.can_copy = not survey.sealed
        self.is_wary = bool(self.doubts) or not all(is_box2d(each) or is_emulator(each) for each in survey.sealed)
        return survey

    def step(self, action: Any) -> Any:
        if self.is_busy:  # the environment is calling itself
            return self._step(action)
        kind, calls = type(action), self._calls
        if kind is not self._kind or not self._quick_steps:
            return self._careful_step(action)
        if kind is not _ARRAY:
            calls += self._code
            calls.extend(action)  # a NumPy scalar's `tobytes` takes several times as long
        elif action.shape == self._shape and action.dtype == self._dtype:
            calls += self._code
            calls += action.tobytes()
        else:
            return self._careful_step(action)
        self._quick_steps -= 1
        self.is_busy = True
        try:
            self._latest = result = self._step(action)
        finally:
            self.is_busy = False
        try:
            reward = result[1]
            self._results.append(reward if type(reward) in NUMBERS else reward_number(reward))
        except (TypeError, LookupError):  # the VecEnv explains what a step must return
            self.tape.add(GAP)
        return result

    def _careful_step(self, action: Any) -> Any:
        mark = None
        is_due = time.monotonic() >= self._next_mark or self._probes[STEP] in (_PROBED[STEP], 1)
        if is_due:
            began, survey = time.thread_time(), self.look_around()
            mark = self._mark(survey) if self.can_copy else None
            self._pause_after(began)
            self._wants_episode = True
        entry = self.tape.entry(STEP, action)
        self._latest = result = self._record(STEP, entry, is_due, self._step, action)
        try:
            self._results.append(reward_number(result[1]))
        except (TypeError, LookupError):
            self.tape.add(GAP)
        if is_due or not self._quick_steps:
            self._look()
            self._keep("step", mark)
            self._quick_steps = LOOK_EVERY
        else:
            self._quick_steps -= 1
        is_watched = self._probes[STEP] > 0 or self._watched(STEP)
        self._kind = None
        if entry and not is_watched and (type(action) is np.ndarray or isinstance(action, np.generic)):
            self._kind, self._dtype, self._shape, self._code = type(action), action.dtype, action.shape, code_of(entry)
        return result

    def reset(self, **arguments: Any) -> Any:
        if self.is_busy:
            return self.methods[RESET](**arguments)
        entry = self.tape.entry(RESET, arguments or None)
        # After a lost life the game goes on, and with it the emulator's sticky action, which its state leaves out.
        if self._wants_episode and all(vars(layer).get("was_real_done", True) for layer in self.layers):
            return self._marked_reset(entry, arguments)
        self._latest = result = self._record(RESET, entry, False, self.methods[RESET], **arguments)
        self._look()
        return result

    def _marked_reset(self, entry: bytes | None, arguments: dict[str, Any]) -> Any:
        began, before = time.thread_time(), self.look_around()
        mark = self._mark(before)
        self._pause_after(began)
        with when_world_is_emptied(self.layers[-1], lambda world: setattr(mark, "free_nodes", free_nodes(world))):
            self._latest = result = self._record(RESET, entry, True, self.methods[RESET], **arguments)
        self._look()
        if before.sealed or self.tape.size_from((0, 0)) < SHORT_TAPE:
            old = set(map(id, before.sealed))
            kept = [each for each in self.look_around().sealed if id(each) in old and _may_remember(each, mark)]
            self.doubts.update(f"a {type(each).__name__}" for each in kept)
        self._wants_episode = False
        self._keep("episode", mark)
        if mark.start == (0, 0) and "origin" in self.marks:
            self.marks["origin"] = mark
        return result

    def __call__(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls any method. One whose arguments are not data is left out, and a replay shows whether it mattered."""
        method = self.env.get_wrapper_attr(name)
        if self.is_busy or name in _PURE or name in self.methods:
            return method(*args, **kwargs)
        entry = self.tape.entry(name, (args, kwargs) if args or kwargs else None)
        result = self._record(name, entry or b"", False, method, *args, **kwargs)
        if len(self._calls) > LONG_TAPE:
            self._trim()
        return result

    def _record(
        self, name: str, entry: bytes | None, probes: bool, method: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Makes a call, and puts it on the tape after the state of any of the process's generators that it drew on."""
        left = self._probes.get(name, 2)
        self._probes[name] = left - 1
        watched = GENERATORS if probes or left > 0 else self._watched(name)
        before = {generator: read_words(generator) for generator in watched} if watched else {}
        self.is_busy = True
        try:
            result = method(*args, **kwargs)
        finally:
            self.is_busy = False
        for generator, words in before.items():
            if read_words(generator).tobytes() != words.tobytes():
                self._draws.setdefault(name, set()).add(generator)
                self.tape.add(DRAW, (generator, *difference(words, self._words.get(generator))))
                self._words[generator] = words
        if entry is None:
            self.tape.add(GAP)
        else:
            self._calls += entry
        return result

    def _watched(self, name: str) -> Any:
        """Reading a generator costs more than a simple step, so it is spared where a copy is all that is needed."""
        return self._draws.get(name, ()) if self.is_wary or not self.can_copy else ()

    def _look(self) -> None:
        latest, self._latest = self._latest, None
        if latest is not None:
            self.tape.add(LOOK)
            self._results.append(appearance(latest))

    def _mark(self, survey: Survey) -> Mark:
        self._words.clear()  # so that the tape can be read from here
        return Mark(take_copy(self.layers, survey, None), self.tape.end, self.tape.end)

    def _pause_after(self, began: float) -> None:
        cost = max(time.thread_time() - began, 2e-4)  # some systems count in steps of 16 ms
        self._next_mark = time.monotonic() + PAUSE * self.share * cost

    def _keep(self, name: str, mark: Mark | None) -> None:
        if mark is not None:
            mark.checked = self.tape.end
            self.marks[name] = mark
        self._trim()

    def _trim(self) -> None:
        marks, long = self.marks, max(SHORT_TAPE, LONG_TAPE // self.share)
        limit = long if self.is_wary or not self.can_copy else SHORT_TAPE
        if "origin" in marks and "episode" in marks:
            seconds, size = (LONG_HISTORY_S, long) if self.is_wary else (SHORT_HISTORY_S, SHORT_TAPE)
            if time.monotonic() - self._began > seconds or self.tape.size_from((0, 0)) > size:
                del marks["origin"]
        for name, mark in list(marks.items()):
            if self.tape.size_from(mark.start) > (long if name == "step" else limit):
                del marks[name]
                self._wants_episode = True
        first = min((mark.start for mark in marks.values()), default=self.tape.end)
        if first != (0, 0):
            self.tape.drop_before(first)
            for name, mark in marks.items():
                start, checked = ((at[0] - first[0], at[1] - first[1]) for at in (mark.start, mark.checked))
                marks[name] = dataclasses.replace(mark, start=start, checked=checked)


def appearance(result: Any) -> int:
    """A checksum of what `step` or `reset` returned, but for the info, which often holds times."""
    if not isinstance(result, (tuple, list)):
        return 0
    return digest(result[0] if len(result) == 2 else result[:-1])


def _may_remember(survivor: Any, mark: Mark) -> bool:
    """Whether a sealed object that has outlived a reset can bring anything into the new episode."""
    if is_box2d(survivor):
        return type(survivor).__name__ == "b2World" and mark.free_nodes is None
    is_a_value = type(survivor).__hash__ not in (None, object.__hash__)
    return not (is_a_value or is_emulator(survivor))
