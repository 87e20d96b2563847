"""Which lesson each environment parameter is in, and when it moves on (docs/curricula.md)."""

import dataclasses
import itertools
import math
import warnings
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from canter.academy.samplers import Constant, Sampler
from canter.academy.settings.schema import (
    BrainCurriculum,
    CompletionCriteria,
    Lesson,
    RunSettings,
    SettingsWarning,
    without_team,
)
from canter.experiment.errors import RunError, described, nearest

_FORMAT = 1
_KEPT = 0.25
"""The share of the smoothed measure that outlasts a check."""


class Change(NamedTuple):
    """What a new lesson asks of the world."""

    parameters: dict[str, Sampler]
    """All that are now in force."""
    reset: bool
    """Whether every episode is to start anew, and unfinished segments are to be dropped."""
    lines: tuple[str, ...]


class _Stage(NamedTuple):
    name: str
    values: dict[str, Sampler]
    criteria: CompletionCriteria | None


class _Returns:
    """The latest episodes' returns. They are checked at every exchange, and change at few."""

    def __init__(self, size: int) -> None:
        self.latest: deque[float] = deque(maxlen=size)
        self.mean = math.nan

    def add(self, returns: Iterable[float]) -> None:
        self.latest.extend(map(float, returns))
        self.mean = sum(self.latest) / len(self.latest) if self.latest else math.nan

    def clear(self) -> None:
        self.latest.clear()
        self.mean = math.nan


@dataclass
class _Course:
    """Lessons that follow each other: today one parameter's, and in the old folder all of one brain's."""

    name: str
    stages: list[_Stage]
    is_old: bool
    number: int = 0
    smoothed: float = 0.0

    @property
    def key(self) -> str:
        return f"{'brain' if self.is_old else 'parameter'} {self.name}"

    @property
    def criteria(self) -> CompletionCriteria | None:
        """The last lesson never ends."""
        return self.stages[self.number].criteria if self.number + 1 < len(self.stages) else None

    def is_smoothed(self, criteria: CompletionCriteria) -> bool:
        return criteria.signal_smoothing and (self.is_old or criteria.measure == "reward")

    def passes(self, criteria: CompletionCriteria, returns: _Returns, progress: float) -> bool:
        if len(returns.latest) < criteria.min_lesson_length:
            return False
        measure = progress if criteria.measure == "progress" else returns.mean
        if math.isnan(measure) or (self.is_old and measure == 0):
            return False
        if self.is_smoothed(criteria):
            measure = self.smoothed = _KEPT * self.smoothed + (1 - _KEPT) * measure
        return measure > criteria.threshold

    def title(self, number: int) -> str:
        name = self.stages[number].name
        return f"lesson {number}" + (f" ({name})" if name else "")

    def __str__(self) -> str:
        values = self.stages[self.number].values
        if len(self.stages) == 1 and not self.is_old:
            return f"{self.name} = {values[self.name]}"
        settings = ", ".join(f"{name} = {value}" for name, value in values.items())
        return f"{self.name} is in {self.title(self.number)}: {settings}"


class Curriculum:
    """The lessons of a run's `environment_parameters` and of its old `curriculum` folder, each by its own rule.

    :param seed: by default the run's. A sampler whose seed is -1 gets this plus the count of such samplers before it.
    """

    def __init__(self, settings: RunSettings, seed: int | None = None) -> None:
        seeds = itertools.count(max(settings.env_settings.seed, 0) if seed is None else seed)
        self._courses = [
            _Course(name, [_stage(name, lesson, seeds) for lesson in lessons], is_old=False)
            for name, lessons in settings.environment_parameters.items()
        ]
        self._courses += [_Course(brain, _old_stages(brain, old), True) for brain, old in settings.curriculum.items()]
        sizes: dict[tuple[str, bool], int] = {}
        for course in self._courses:
            for criteria in (stage.criteria for stage in course.stages if stage.criteria):
                key = criteria.behavior, course.is_old
                sizes[key] = max(sizes.get(key, 0 if course.is_old else 1), criteria.min_lesson_length)
        self._returns = {key: _Returns(size) for key, size in sizes.items()}
        self._progress: dict[str, float] = {}
        self._first_lesson = settings.checkpoint_settings.lesson
        for course in self._courses:
            course.number = min(self._first_lesson or 0, len(course.stages) - 1)

    @property
    def parameters(self) -> dict[str, Sampler]:
        """All that are in force. Where two brains' files set one, the later file's value counts."""
        return {name: value for each in self._courses for name, value in each.stages[each.number].values.items()}

    @property
    def brains(self) -> frozenset[str]:
        """Those whose returns or progress the lessons go by."""
        return frozenset(brain for brain, _ in self._returns)

    @property
    def numbers(self) -> dict[str, int]:
        """The lesson, from 0, of each parameter that has several, and of each brain of an old folder."""
        return {course.name: course.number for course in self._courses if len(course.stages) > 1}

    def add_returns(self, brain: str, returns: Iterable[float]) -> None:
        """Of episodes that have just ended."""
        returns, brain = list(returns), without_team(brain)
        for is_old in (False, True):
            if returns and (brain, is_old) in self._returns:
                self._returns[brain, is_old].add(returns)

    def advance(self, progress: Mapping[str, float]) -> Change | None:
        """Checks each lesson once, and moves up by one those that are done. Smoothing goes by the number of calls.

        :param progress: each training brain's steps over its `max_steps`. The lessons of any other brain wait.
        """
        self._progress = {without_team(brain): share for brain, share in progress.items()}
        passed: list[tuple[_Course, CompletionCriteria]] = []
        for course in self._courses:
            if (criteria := course.criteria) and (brain := criteria.behavior) in self._progress:
                returns = self._returns[brain, course.is_old]
                if course.passes(criteria, returns, self._progress[brain]):
                    passed.append((course, criteria))
        if not passed:
            return None
        for course, _ in passed:
            course.number += 1
            for (brain, is_old), returns in self._returns.items():
                if is_old == course.is_old and (brain == course.name or not is_old):
                    returns.clear()
        reset = any(criteria.require_reset for _, criteria in passed)
        return Change(self.parameters, reset, tuple(str(course) for course, _ in passed))

    def lessons(self, brain: str | None = None) -> dict[str, int]:
        """The lesson numbers, from 0, by TensorBoard tag. With no `brain`, several old curricula get a tag each."""
        old = [each for each in self._courses if each.is_old and (brain is None or each.name == without_team(brain))]
        tags = {f"Environment/Lesson Number/{each.name}": each.number for each in self._courses if not each.is_old}
        return tags | {"Environment/Lesson" + (f"/{each.name}" if len(old) > 1 else ""): each.number for each in old}

    def describe(self) -> list[str]:
        """A line for each parameter, or for each brain of an old folder: its lesson and values."""
        return [str(course) for course in self._courses]

    def waiting(self, brain: str | None = None) -> list[str]:
        """What each next lesson is waiting for: all of them, or those that go by one brain."""
        return [
            f"{course.name}: {course.title(course.number + 1)} waits for {self._awaited(course, criteria)}."
            for course in self._courses
            if (criteria := course.criteria) and (brain is None or criteria.behavior == without_team(brain))
        ]

    def _awaited(self, course: _Course, criteria: CompletionCriteria) -> str:
        brain, returns = criteria.behavior, self._returns[criteria.behavior, course.is_old]
        is_reward = criteria.measure == "reward"
        if is_reward and returns.latest.maxlen == 0:
            return "ever: with min_lesson_length 0 there are no returns to take the mean of"
        goal = f"{'a mean reward' if is_reward else 'progress'} above {criteria.threshold:g}"
        now = returns.mean if is_reward else self._progress.get(brain, math.nan)
        facts = [] if math.isnan(now) else [f"now {now:.4g}"]
        lacking = max(criteria.min_lesson_length, int(is_reward)) - len(returns.latest)
        if lacking > 0:
            goal = f"{lacking} more episode{'s' * (lacking > 1)} of {brain}, and {goal}"
        else:
            goal = goal.replace(" above", f" of {brain} above", 1)
            if course.is_old and now == 0:
                facts.append("and exactly 0 never counts")
            elif course.is_smoothed(criteria) and f"{course.smoothed:.4g}" != f"{now:.4g}":
                facts.append(f"smoothed {course.smoothed:.4g}")
        return goal + (f" ({', '.join(facts)})" if facts else "")

    def check_brains(self, trained: Collection[str]) -> None:
        """Warns of lessons that go by a brain that is not training, and so cannot end."""
        names = {without_team(name) for name in trained}
        for brain in sorted(self.brains - names):
            match = nearest(brain, names)
            hint = f"Did you mean {match}?" if match else f"Those that train are: {', '.join(sorted(names)) or 'none'}."
            message = f"Lessons go by the brain {brain}, and cannot advance while none of that name trains. {hint}"
            warnings.warn(message, SettingsWarning, stacklevel=2)

    def state(self) -> dict[str, Any]:
        """Plain data, for `restore`."""
        return {
            "format": _FORMAT,
            "lessons": {each.key: {"number": each.number, "smoothed": each.smoothed} for each in self._courses},
            "returns": [
                {"brain": brain, "old": is_old, "latest": list(returns.latest)}
                for (brain, is_old), returns in self._returns.items()
            ],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        """Goes on from `state`, but for a `lesson` that the settings give. A curriculum that is new starts afresh."""
        try:
            if state["format"] != _FORMAT:
                raise RunError(f"it has format {state['format']}, and this canter reads format {_FORMAT}")
            saved = {key: (int(each["number"]), float(each["smoothed"])) for key, each in state["lessons"].items()}
            latest = {(each["brain"], each["old"]): list(map(float, each["latest"])) for each in state["returns"]}
            if any(number < 0 for number, _ in saved.values()):
                raise RunError("a lesson's number is negative")
        except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
            raise RunError(f"The saved state of the curriculum cannot be read: {described(error)}.") from error
        is_moved = False
        for course in (course for course in self._courses if course.key in saved):
            number, course.smoothed = saved[course.key]
            if self._first_lesson is None:
                course.number = min(number, len(course.stages) - 1)
            if course.number != number:
                is_moved = True
                cause = "has no such lesson now" if self._first_lesson is None else "is moved by --lesson"
                message = f"{course.name} had reached lesson {number}, and {cause}. It goes on in {course.number}."
                warnings.warn(message, SettingsWarning, stacklevel=2)
        for key, returns in self._returns.items():
            returns.clear()
            returns.add(() if is_moved else latest.get(key, ()))


def _stage(parameter: str, lesson: Lesson, seeds: "itertools.count[int]") -> _Stage:
    value = lesson.value if lesson.value.seed != -1 else dataclasses.replace(lesson.value, seed=next(seeds))
    return _Stage(lesson.name, {parameter: value}, lesson.completion_criteria)


def _old_stages(brain: str, old: BrainCurriculum) -> list[_Stage]:
    criteria = [
        CompletionCriteria(brain, old.measure, threshold, old.min_lesson_length, old.signal_smoothing, True)
        for threshold in old.thresholds
    ]
    return [
        _Stage("", {name: Constant(values[number]) for name, values in old.parameters.items()}, each)
        for number, each in enumerate([*criteria, None])
    ]
