"""The values of environment parameters. A seed of -1 has yet to be derived from the run's."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import TYPE_CHECKING

from canter.experiment.errors import RunError, at, shown

if TYPE_CHECKING:
    from numpy.random import Generator


@dataclass(frozen=True)
class Constant:
    value: float = 0.0
    seed: int = -1

    def draw(self, generator: Generator) -> float:
        return float(self.value)

    def __str__(self) -> str:
        return f"{self.value:g}"


@dataclass(frozen=True)
class Uniform:
    min_value: float = 0.0
    max_value: float = 1.0
    seed: int = -1

    def __post_init__(self) -> None:
        if not self.min_value <= self.max_value:
            with at("min_value"):
                raise RunError(f"min_value is {self.min_value:g}, and must not be above max_value, {self.max_value:g}.")

    def draw(self, generator: Generator) -> float:
        return float(generator.uniform(self.min_value, self.max_value))

    def __str__(self) -> str:
        return f"uniform({self.min_value:g}, {self.max_value:g})"


@dataclass(frozen=True)
class Gaussian:
    mean: float = 1.0
    st_dev: float = 1.0
    seed: int = -1

    def __post_init__(self) -> None:
        if not self.st_dev >= 0:
            with at("st_dev"):
                raise RunError(f"st_dev must be at least 0, not {self.st_dev:g}.")

    def draw(self, generator: Generator) -> float:
        return float(generator.normal(self.mean, self.st_dev))

    def __str__(self) -> str:
        return f"gaussian({self.mean:g}, {self.st_dev:g})"


@dataclass(frozen=True)
class MultiRangeUniform:
    """Each interval is as likely as it is long."""

    intervals: tuple[tuple[float, float], ...] = ((0.0, 1.0),)
    seed: int = -1

    def __post_init__(self) -> None:
        with at("intervals"):
            for interval in self.intervals:
                if len(interval) != 2 or not interval[0] <= interval[1]:
                    raise RunError(f"Each of intervals must be [lowest, highest], and one is {shown(list(interval))}.")
            if not any(low < high for low, high in self.intervals):
                raise RunError("intervals needs one with some length, since each is as likely as it is long.")

    def draw(self, generator: Generator) -> float:
        offset = float(generator.uniform(0, sum(high - low for low, high in self.intervals)))
        for low, high in self.intervals:
            if offset < high - low:
                break
            offset -= high - low
        return min(low + offset, float(high))

    def __str__(self) -> str:
        return f"uniform({' or '.join(f'{low:g} to {high:g}' for low, high in self.intervals)})"


Sampler = Constant | Uniform | Gaussian | MultiRangeUniform

SAMPLERS: dict[str, type[Sampler]] = {
    "constant": Constant,
    "uniform": Uniform,
    "gaussian": Gaussian,
    "multirangeuniform": MultiRangeUniform,
}
"""By `sampler_type`."""


def as_sampler(value: Sampler | float) -> Sampler:
    if isinstance(value, Sampler):
        return value
    if not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise RunError(f"An environment parameter must be a finite number or a sampler, not {shown(value)}.")
    return Constant(float(value))
