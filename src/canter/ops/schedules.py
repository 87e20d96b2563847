"""Hyperparameters that follow the progress of training, which runs from 1 at the start to 0 at the end."""

import bisect
import math
import numbers
import warnings
from collections import deque
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import SupportsFloat

Schedule = Callable[[float], float]


def value_at(number_or_schedule: SupportsFloat | Schedule, progress_remaining: float) -> float:
    """The present value of a hyperparameter that may or may not be scheduled."""
    if callable(number_or_schedule):
        return float(number_or_schedule(progress_remaining))
    return float(number_or_schedule)


class ConstantSchedule:
    """Always ``val``."""

    def __init__(self, val: float) -> None:
        self.val = val

    def __call__(self, _: float) -> float:
        return self.val

    def __repr__(self) -> str:
        return f"ConstantSchedule(val={self.val})"


class LinearSchedule:
    """Moves from ``start`` to ``end`` over the first ``end_fraction`` of training, then stays there."""

    def __init__(self, start: float, end: float, end_fraction: float) -> None:
        self.start = start
        self.end = end
        self.end_fraction = end_fraction

    def __call__(self, progress_remaining: float) -> float:
        elapsed = 1 - progress_remaining
        if elapsed >= self.end_fraction or self.end_fraction == 0:
            return self.end
        return self.start + elapsed * (self.end - self.start) / self.end_fraction

    def __repr__(self) -> str:
        return f"LinearSchedule(start={self.start}, end={self.end}, end_fraction={self.end_fraction})"


class ProportionalSchedule(LinearSchedule):
    """``start`` times the progress remaining, even if that is negative. The RL Zoo writes it as ``lin_3e-4``."""

    def __init__(self, start: float) -> None:
        super().__init__(start, 0.0, 1.0)

    def __call__(self, progress_remaining: float) -> float:
        return self.start * progress_remaining if progress_remaining < 0 else super().__call__(progress_remaining)

    def __repr__(self) -> str:
        return f"ProportionalSchedule(start={self.start})"


def written_ends(text: str) -> list[str]:
    """The numbers, still as text, in ``lin_3e-4`` or ``lin_0.2_to_0.1``. Empty for text that is no such schedule."""
    return text.removeprefix("lin_").split("_to_", 1) if text.startswith("lin_") else []


def linear_between(start: float, end: float | None = None) -> LinearSchedule:
    """The schedule that those numbers stand for."""
    return ProportionalSchedule(start) if end is None else LinearSchedule(start, end, 1.0)


class FloatSchedule:
    """Makes a number or any function of progress into a schedule that returns a Python float."""

    value_schedule: Schedule

    def __init__(self, value_schedule: Schedule | float) -> None:
        if isinstance(value_schedule, FloatSchedule):
            self.value_schedule = value_schedule.value_schedule
        elif callable(value_schedule):
            self.value_schedule = value_schedule
        elif isinstance(value_schedule, numbers.Real):
            self.value_schedule = ConstantSchedule(float(value_schedule))
        else:  # the exception type is Stable-Baselines3's
            raise AssertionError(f"A schedule must be a float or a callable, not {value_schedule!r}")

    def __call__(self, progress_remaining: float) -> float:
        return float(self.value_schedule(progress_remaining))

    def __repr__(self) -> str:
        return f"FloatSchedule({self.value_schedule})"


class TableSchedule:
    """Straight lines between ``(progress[i], values[i])``, level beyond both ends: a function as it is stored.

    :param progress: strictly increasing. Two neighbouring floats make a jump.
    :param name: what the function was called.
    """

    def __init__(self, progress: Sequence[float], values: Sequence[float], name: str = "table") -> None:
        self.progress = [float(p) for p in progress]
        self.values = [float(v) for v in values]
        self.__name__ = name
        increasing = all(a < b for a, b in pairwise(self.progress))
        if not (increasing and 0 < len(self.progress) == len(self.values)):
            raise ValueError("A table needs one or more points in increasing order, and one value for each")

    def __call__(self, progress_remaining: float) -> float:
        right = bisect.bisect_right(self.progress, progress_remaining)
        if right in (0, len(self.progress)):
            return self.values[max(right - 1, 0)]
        left = right - 1
        return _on_line(
            (self.progress[left], self.values[left]), (self.progress[right], self.values[right]), progress_remaining
        )

    def __repr__(self) -> str:
        return f"TableSchedule({self.__name__}, {len(self.values)} points, {self(1.0):g} to {self(0.0):g})"


OWN_SCHEDULES = (ConstantSchedule, LinearSchedule, ProportionalSchedule, TableSchedule)
"""Those that are data, and run none of the user's code."""

_Point = tuple[float, float]
_GRID = 1024
_MAX_PROBES = 65_536  # enough to pin down a thousand jumps, and bounds the work on a noisy function
_TOLERANCE = 1e-6


def tabulate(schedule: Schedule, name: str = "table") -> TableSchedule:
    """Sample ``schedule`` on [0, 1], more finely where it bends or jumps.

    Constant and step functions come out exact, straight lines to rounding, and curves to about a millionth of
    their range. Points where it has no finite value (``1 / progress`` at 0) are left out.
    """

    def sample(progress: float) -> float:
        try:
            return float(schedule(progress))
        except (ArithmeticError, ValueError, IndexError):
            return math.nan

    points = [(i / _GRID, value) for i in range(_GRID + 1) if math.isfinite(value := sample(i / _GRID))]
    if not points:
        raise ValueError(f"The schedule {name} has no finite value between 0 and 1")
    floor = 1e-3 * max(abs(value) for _, value in points)
    spans = deque(pairwise(points))
    for _ in range(_MAX_PROBES):
        if not spans:
            break
        left, right = spans.popleft()
        # Off centre, because the middle of an even staircase lies on the line between its ends.
        progress = left[0] + 0.45 * (right[0] - left[0])
        if progress in (left[0], right[0]) or not math.isfinite(value := sample(progress)):
            continue
        partly_level = (value == left[1]) != (value == right[1])
        if partly_level or abs(value - _on_line(left, right, progress)) > _TOLERANCE * max(abs(value), floor):
            points.append((progress, value))
            spans.extend([(left, points[-1]), (points[-1], right)])
    corners = _corners(sorted(points))
    return TableSchedule([p for p, _ in corners], [v for _, v in corners], name)


def _on_line(left: _Point, right: _Point, progress: float) -> float:
    return left[1] + (progress - left[0]) / (right[0] - left[0]) * (right[1] - left[1])


def _corners(points: list[_Point]) -> list[_Point]:
    """Drop each point that lies, to rounding, on the line from the last one kept to the next."""
    kept = points[:1]
    for point, following in pairwise(points[1:]):
        edge_of_level = (point[1] == kept[-1][1]) != (point[1] == following[1])
        error = abs(point[1] - _on_line(kept[-1], following, point[0]))
        if edge_of_level or error > 1e-13 * max(abs(kept[-1][1]), abs(following[1])):
            kept.append(point)
    return kept + points[1:][-1:]


def _deprecated(old: str, new: type) -> None:
    warnings.warn(f"{old}() is deprecated: {new.__name__} takes the same arguments", stacklevel=3)


def get_schedule_fn(value_schedule: Schedule | float) -> Schedule:
    """The former spelling of `FloatSchedule`."""
    _deprecated("get_schedule_fn", FloatSchedule)
    return FloatSchedule(value_schedule)


def get_linear_fn(start: float, end: float, end_fraction: float) -> Schedule:
    """The former spelling of `LinearSchedule`."""
    _deprecated("get_linear_fn", LinearSchedule)
    return LinearSchedule(start, end, end_fraction)


def constant_fn(val: float) -> Schedule:
    """The former spelling of `ConstantSchedule`."""
    _deprecated("constant_fn", ConstantSchedule)
    return ConstantSchedule(val)
